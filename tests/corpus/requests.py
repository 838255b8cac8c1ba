"""Requests for the corpus's models, drawn from a model's signature."""

import numpy as np

VOCABULARY = 100
END_TOKEN = VOCABULARY - 1
POSITIONS = 64
WORDS = ["fast", "slow", "queue", "Batch", "model", "tensor", "answer", "wrong", "right", "the"]


def draw(session, random, lengths, padded_to=None, filler=0):
    """One row for each of `lengths`. Texts are padded with `filler`, to the longest unless told otherwise."""
    width = padded_to or max(lengths)
    is_real = np.arange(width) < np.array(lengths)[:, None]
    request = {}
    for each in session.get_inputs():
        if each.name == "input_ids":
            ids = random.integers(3, END_TOKEN, is_real.shape)
            ids[np.arange(len(lengths)), np.array(lengths) - 1] = END_TOKEN
            value = np.where(is_real, ids, filler)
        elif each.name == "attention_mask":
            value = is_real.astype(np.int64)
        elif each.name == "token_type_ids":
            value = random.integers(0, 2, is_real.shape)
        elif each.type == "tensor(string)":
            texts = np.array([" ".join(random.choice(WORDS, length)) for length in lengths], object)
            value = texts.reshape(-1, *each.shape[1:])
        else:
            value = random.standard_normal((len(lengths), *each.shape[1:]), np.float32)
        request[each.name] = value
    return request
