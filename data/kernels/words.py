"""Kernels that turn tokens into characters, for `pretrain.data.words`."""

import numpy as np

from pretrain.data.kernels.random import kernel, to_int64

REPLACEMENT, LAST_CHARACTER = 0xFFFD, 0x10FFFF
_SPACE = 0x20


@kernel
def decode_tokens(
    tokens: np.ndarray,
    spellings: np.ndarray,
    offsets: np.ndarray,
    codes: np.ndarray,
    first_characters: np.ndarray,
) -> int:
    """Decodes the tokens' UTF-8 into code points, and returns their count.

    Token `t` is spelt `spellings[offsets[t]:offsets[t + 1]]`. An incomplete or invalid character is
    U+FFFD. `first_characters` gets each token's index in `codes`, or -1 if the token starts inside
    a character.
    """
    count = missing = value = 0
    for index in range(len(tokens)):
        start, stop = offsets[tokens[index]], offsets[tokens[index] + 1]
        first_characters[index] = -1 if spellings[start] & 0xC0 == 0x80 else count
        for offset in range(start, stop):
            byte = to_int64(spellings[np.uint64(offset)])
            if byte < 0x80:
                codes[np.uint64(count)], missing = byte, 0
                count += 1
            elif byte >= 0xC0:
                codes[count], missing = REPLACEMENT, 1 + (byte >= 0xE0) + (byte >= 0xF0)
                value = byte & (0x3F >> missing)
                count += 1
            elif missing:
                value, missing = value << 6 | byte & 0x3F, missing - 1
                if missing == 0 and value <= LAST_CHARACTER and value >> 11 != 0xD800 >> 11:
                    codes[count - 1] = value
    return count


@kernel
def select_chunks(codes: np.ndarray, is_marked: np.ndarray, indices: np.ndarray) -> int:
    """Lists the characters of each chunk that has a marked one, and returns their count.

    A chunk starts at a space or control character, as `codes` does, and ends before the next.
    """
    count = index = 0
    while index < len(codes):
        if not is_marked[np.uint64(index)]:
            index += 1
            continue
        while codes[index] > _SPACE:
            index -= 1
        start = index
        while index == start or (index < len(codes) and codes[index] > _SPACE):
            indices[count] = index
            count, index = count + 1, index + 1
    return count
