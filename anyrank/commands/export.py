"""`anyrank export`: a file that works without anyrank."""

from pathlib import Path

from anyrank.trainers import Options, UsageError
from anyrank.trainers.checkpoint.run_folder import write_file

from .loading import load_trained, require_zoo_model


def export_model(options: Options, *, overwrite: bool) -> str:
    """Write the file, and return what to tell the user."""
    zoo_model = require_zoo_model(options, "be exported")
    trained = load_trained(options)
    file = _output_file(options, zoo_model.export_file_name)
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists. Choose another --out, or pass --overwrite.")

    trained.model.float()
    exported = zoo_model.export(trained)
    write_file(file, exported.contents)
    return f"Wrote {file}\n{exported.usage}"


def _output_file(options: Options, default_name: str) -> Path:
    if options.out:
        return options.out / default_name if options.out.is_dir() else options.out
    source = Path(options.init or "")
    if source.is_dir():
        return source / default_name
    return source.with_name(f"{source.stem}-{default_name}")
