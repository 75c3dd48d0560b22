"""The words of --layers, such as conv,96,kernel=5,pool=max,rule=softhebb,rate=0.5."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

CONV_SETTINGS = {"kernel", "stride", "padding", "dilation", "pool"}
RULE_SETTINGS = {"softhebb": {"inverse_temperature"}, "krotov": {"p", "k", "delta"}}


class Layer(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Literal["conv", "linear"]
    units: PositiveInt
    kernel: PositiveInt = 3
    stride: PositiveInt = 1
    padding: NonNegativeInt | None = None  # By default, as much as keeps the size.
    dilation: PositiveInt = 1
    pool: Literal["max", "average", "none"] = "none"
    power: PositiveFloat = 1.0

    rule: Literal["softhebb", "krotov", "oja", "frozen"] = "softhebb"
    rate: PositiveFloat = 1.0  # It multiplies --hebbian-lr.
    inverse_temperature: PositiveFloat = 1.0
    p: Annotated[float, Field(ge=2)] = 2.0
    k: Annotated[int, Field(ge=2)] = 2
    delta: NonNegativeFloat = 0.4


def parse_layers(words: list[str]) -> list[Layer]:
    layers: list[Layer] = []
    for word in words:
        layer = _parse_layer(word)
        if layer.kind == "linear" and layer.model_fields_set & CONV_SETTINGS:
            raise ValueError(f"the linear layer {word!r} has a setting that only a convolution can have")
        for rule, settings in RULE_SETTINGS.items():
            given = layer.model_fields_set & settings
            if given and layer.rule != rule:
                raise ValueError(f"{min(given)} in the layer {word!r} needs rule={rule}")
        if layer.kind == "conv" and layers and layers[-1].kind == "linear":
            raise ValueError(f"the convolution {word!r} cannot follow a linear layer")
        if layer.rule == "krotov" and layer.k > layer.units:
            raise ValueError(f"the layer {word!r} has fewer units than its k")
        layers.append(layer)
    return layers


def _parse_layer(word: str) -> Layer:
    kind, _, rest = word.partition(",")
    units, *settings = rest.split(",")
    fields = {}
    for setting in settings:
        name, _, value = setting.strip().partition("=")
        fields[name.replace("-", "_")] = value

    try:
        return Layer.model_validate(fields | {"kind": kind.strip(), "units": units.strip()})
    except ValidationError as error:
        detail = error.errors()[0]
        wrong_field = detail["loc"][0]
        if wrong_field in Layer.model_fields:
            reason = detail["msg"].lower()
        else:
            reason = f"the settings are {', '.join(list(Layer.model_fields)[2:])}"
        raise ValueError(f"{wrong_field} is wrong in the layer {word!r}: {reason}") from None
