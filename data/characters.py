"""Ranges of characters, as the insides of a regular expression's `[...]`."""

import re

# BERT's ranges, with the later extensions in the two ideographic planes.
IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai and Lao, Burmese, Khmer and kana put no spaces between words either.
UNSPACED = IDEOGRAPHS + "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"

find_ideograph = re.compile(f"[{IDEOGRAPHS}]").search
