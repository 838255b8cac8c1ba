"""Real English: paragraphs of the language reference that comes with Python.

Each list has two halves. Servers are tuned and measured on one, and `fresh` draws from the other.
"""

import re
from functools import cache
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Encoding, Tokenizer

from benchmarks.assets import RERANKER

QUERIES = ["how are exceptions handled", "what does the with statement do", "when is a name looked up"]


@cache
def paragraphs() -> list[str]:
    """Those that are prose, not tables or code. With a query, they have 66 tokens on average."""
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    texts = {" ".join(words) for words in blocks if 13 <= len(words) <= 95}
    return sorted(text for text in texts if text[0].isalpha() and text.endswith("."))


@cache
def sentences() -> list[str]:
    parts = {each for text in paragraphs() for each in re.split(r"(?<=[a-z]\.) (?=[A-Z])", text)}
    return sorted(parts)


def pick(texts: list[str], count: int, random: np.random.Generator, fresh: bool = False) -> list[str]:
    return list(map(str, random.choice(texts[fresh::2], count)))


@cache
def tokenizer_of(repository: str, padded_to: int | None = None) -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding(length=padded_to)
    return tokenizer


def tensors_of(encoded: list[Encoding]) -> dict[str, np.ndarray]:
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


def passages(
    count: int, random: np.random.Generator, padded_to: int | None = None, fresh: bool = False
) -> dict[str, np.ndarray]:
    """One query paired with each of `count` paragraphs, padded to the longest unless told otherwise."""
    query = QUERIES[random.integers(len(QUERIES))]
    pairs = [(query, text) for text in pick(paragraphs(), count, random, fresh)]
    return tensors_of(tokenizer_of(RERANKER, padded_to).encode_batch(pairs))


def real_sentence(
    repository: str, random: np.random.Generator, has_types: bool = True, fresh: bool = False
) -> dict[str, np.ndarray]:
    tensors = tensors_of(tokenizer_of(repository).encode_batch(pick(sentences(), 1, random, fresh)))
    return {name: array for name, array in tensors.items() if has_types or name != "token_type_ids"}
