"""From options to a recipe, which is either a zoo model's or a user's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .custom.options import CustomOptions, is_custom
from .trainers import Options, UsageError
from .zoo import ZOO

if TYPE_CHECKING:
    from .trainers import Recipe

MODEL_CHOICES = "|".join([*ZOO, "FILE.py:FUNCTION"])

# A user's recipe as Python holds it: a function that returns a recipe, or the recipe itself.
RecipeSource = Callable[..., "Recipe"] | Any


def options_class(model: str) -> type[Options]:
    if model in ZOO:
        return ZOO[model].options_class
    if is_custom(model):
        return CustomOptions
    raise UsageError(f"There is no model {model!r}. Choose from {', '.join(ZOO)}, or give FILE.py:FUNCTION.")


def build_recipe(options: Options, source: RecipeSource = None, facts: dict[str, Any] | None = None) -> "Recipe":
    """`facts` describe the data that the model was trained on, such as its classes. Other data must then fit them."""
    # These load torch, which --help does without.
    from .custom.adapter import adapt_recipe
    from .custom.factory import as_factory
    from .custom.loading import find_recipe
    from .custom.source import source_of
    from .trainers.batching.rng import make_key
    from .trainers.patches import seeded_hugging_face_streams, unsharded_distributed_samplers

    def shuffle_seed(number: int) -> int:
        return make_key(options.seed, "shuffle", number) % 2**63

    with bad_input_as_usage_error():
        if options.model in ZOO:
            model = ZOO[options.model].load()
            return model.recipe(options, model.load_data(options, facts or {}))
        assert isinstance(options, CustomOptions)
        with unsharded_distributed_samplers(), seeded_hugging_face_streams(shuffle_seed):
            factory = as_factory(source or find_recipe(options))
            recipe = factory.build(options)
        code = source_of(factory.source, recipe, options.secret_texts())
        return replace(adapt_recipe(recipe, options), _source=code)


@contextmanager
def bad_input_as_usage_error() -> Iterator[None]:
    """What the readers and the networks refuse is bad input, and needs no traceback."""
    try:
        yield
    except ValueError as error:
        from .data import DataError
        from .models import ModelError

        if isinstance(error, DataError | ModelError):
            raise UsageError(str(error)) from None
        raise
