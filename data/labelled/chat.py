"""Records with a list of `messages`: one exchange is a prompt and its response."""

from pretrain.data.fields import plain
from pretrain.data.labelled.example import Columns, Row
from pretrain.data.labelled.roles import ID_NAMES
from pretrain.data.labelled.values import as_text, shown
from pretrain.errors import UserError

_SYSTEM = (["system"], ["developer"])


def as_exchange(row: Row, columns: Columns, labelled: bool) -> Row:
    """Any other row is returned as it is, and so is one that has the column that the user names."""
    fields = {plain(name): value for name, value in row.fields.items()}
    turns = fields.get("messages")
    if not isinstance(turns, list | tuple) or plain(columns.text_column or "") in (
        fields.keys() - {"messages"}
    ):
        return row
    if not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns):
        raise UserError(f"each of the messages needs a 'role' and a 'content': {shown(turns)}.")
    roles = [as_text(turn["role"], "role").strip().casefold() for turn in turns]
    user = int(roles[:1] in _SYSTEM)
    if roles[user:] != ["user", "assistant"] and (labelled or roles[user:] != ["user"]):
        raise UserError(
            f"the turns here are {', '.join(roles[:8]) or 'none'}{', ...' * (len(roles) > 8)}. "
            "Only one exchange is read: a user turn, after any system turn, and an assistant turn."
        )
    texts = [as_text(turn["content"], "content") for turn in turns]
    prompt = "\n\n".join(text for text in texts[: user + 1] if text.strip())
    exchange = {"input": prompt, "target": texts[-1]}
    exchange |= {name: fields[name] for name in ID_NAMES if name in fields}
    return Row(row.where, exchange, has_own_names=False)
