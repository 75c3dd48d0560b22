"""What must not be stored with a run, and what must not leave the machine for a tracker."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "<secret>"  # This is stored in place of a secret.

SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|credentials?|auth|authorization|apikey"
    r"|(api|access|secret|private|license|account|subscription|wandb|hf|openai|aws)_key(_id)?)$"
)
# In a language model, a token is a piece of text.
TOKEN_OF_TEXT = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|unk|unknown|sep|cls|class|mask|blank|start|end|stop|special|image|placeholder"
    r"|initializer|instance|target|prompt|prefix|first|last|next|new)_token$"
)
SECRET_TEXT = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]*\d)[\w-]{40,}|(gh[pousr]|github_pat|wandb_v1)_\w{30,}|AKIA[A-Z0-9]{16})"
    r"|(?<=://)[^\s/@:'\"{}]*:[^\s/@'\"{}]+(?=@)"  # A user and a password in an address.
    r"|(?:(?<=token=)|(?<=signature=)|(?<=[?&]sig=)|(?<=[?&]key=)|(?<=api_key=))[\w%+/.~-]{12,}(?=[&'\"]|$)",
    re.IGNORECASE,
)
PATH_OR_ADDRESS = re.compile(r"^[/~.\\]|^[A-Za-z]:[/\\]|://|/$|/.*/|\.[A-Za-z]\w{0,11}$")
MIN_HIDDEN_LENGTH = 6  # A shorter secret would also be found inside ordinary words.


def is_secret_name(name: str) -> bool:
    """Whether an option or a variable of this name holds a secret, like `hf_token`, `API_KEY` or `dbPassword`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(SECRET_NAME.search(name)) and not TOKEN_OF_TEXT.search(name)


def is_secret(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    return value == HIDDEN or is_secret_name(name) or bool(SECRET_TEXT.search(value))


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: HIDDEN if is_secret(name, value) else value for name, value in options.items()}


def hide_secrets(text: str, known_secrets: Iterable[str] = ()) -> str:
    """Hide the known secrets, and whatever looks like one, in a message or in source code."""
    for secret in known_secrets:
        if len(secret) >= MIN_HIDDEN_LENGTH:
            text = text.replace(secret, HIDDEN)
    return SECRET_TEXT.sub(HIDDEN, text)


def names_a_file(value: Any) -> bool:
    """A path may give away a user's name or a patient's. A name on a hub, such as "google/vit", is no path."""
    if isinstance(value, list | tuple):
        return any(map(names_a_file, value))
    return isinstance(value, str) and bool(PATH_OR_ADDRESS.search(value) or os.path.lexists(value))
