"""Real English for the reranker: paragraphs of the language reference that comes with Python."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.assets import RERANKER

QUERIES = ["how are exceptions handled", "what does the with statement do", "when is a name looked up"]


@cache
def paragraphs() -> list[str]:
    """Those of 20 to 100 words that are prose, not tables or code."""
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    texts = {" ".join(words) for words in blocks if 20 <= len(words) <= 100}
    return sorted(text for text in texts if text[0].isalpha() and text.endswith("."))


@cache
def _tokenizer(padded_to: int | None) -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(RERANKER, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding(length=padded_to)
    return tokenizer


def passages(count: int, random: np.random.Generator, padded_to: int | None = None) -> dict[str, np.ndarray]:
    """One query paired with each of `count` paragraphs, padded to the longest unless told otherwise."""
    query = QUERIES[random.integers(len(QUERIES))]
    pairs = _tokenizer(padded_to).encode_batch(
        [(query, str(text)) for text in random.choice(paragraphs(), count)]
    )
    return {
        "input_ids": np.array([each.ids for each in pairs]),
        "attention_mask": np.array([each.attention_mask for each in pairs]),
        "token_type_ids": np.array([each.type_ids for each in pairs]),
    }
