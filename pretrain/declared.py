"""Limits on the sizes that a model's files declare, checked before anything is built from them."""

from pretrain import settings
from pretrain.errors import UserError
from pretrain.files import Location
from pretrain.recipes import Recipe
from pretrain.tasks import Tuning

_MOST = {
    **dict.fromkeys(("model.layers", "model.highways", "model.letters", "lstm.layers"), 2**10),
    **dict.fromkeys(("model.width", "model.heads", "model.filters", "beams"), 2**16),
    **dict.fromkeys(("seq_len", "memory", "prompt_tokens", "model.classes"), 2**20),
    **dict.fromkeys(("max_length", "max_new_tokens"), 2**24),
    **dict.fromkeys(("vocab_size", "new_tokens"), 2**28),
}
_OTHER_SHAPES, _MOST_OF_OTHERS = ("model.", "lstm.", "lora.", "adapters."), 2**24
_HARMLESS = 2**24


def check_sizes(folder: Location, recipe: Recipe, tuning: Tuning | None, stored: int) -> None:
    """`stored` is how many numbers the folder's weights hold."""
    for each in filter(None, (recipe, tuning)):
        for name, value in settings.values(each).items():
            most = _MOST.get(name, _MOST_OF_OTHERS if name.startswith(_OTHER_SHAPES) else None)
            if most and isinstance(value, int) and value > most:
                raise UserError(
                    f"{folder} declares {settings.flag(name)} {value:,}. The limit is {most:,}."
                )
    # Even to find its shapes, a model may build a matrix of the size of a layer's query kernel.
    config = recipe.model
    kernel = config.attention_width * max(config.width, config.head_width)
    if config.layers * kernel > max(stored, _HARMLESS):
        raise more_than_stored(folder, stored)


def more_than_stored(folder: Location, stored: int) -> UserError:
    return UserError(
        f"{folder} declares a larger model than its weights, which hold {stored:,} numbers."
    )
