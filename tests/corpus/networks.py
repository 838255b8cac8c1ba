"""Architectures that people export from PyTorch, shrunk and given random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests.corpus.requests import END_TOKEN, POSITIONS, VOCABULARY

WIDTH = 32
# Wide weights make attention uneven, so that a leak from padding or a neighbour shows in the answer.
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": WIDTH,
    "max_position_embeddings": POSITIONS + 2,
    "initializer_range": 0.2,
}
DECODER = {**ENCODER, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False, "pad_token_id": 0}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END_TOKEN}
VISION = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": WIDTH,
    "image_size": 32,
    "patch_size": 8,
}


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    # The sample that the exporter traces, by input name. Inputs of integers have a variable length.
    sample: Callable[[], dict[str, torch.Tensor]]


class Headed(nn.Module):
    """A network with a function of its result and its inputs as the output."""

    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, *inputs):
        return self.head(self.body, *inputs)


def tokens(*names):
    ids = torch.randint(3, VOCABULARY - 1, (2, 12))
    mask = torch.ones_like(ids)
    mask[1, 7:] = 0
    values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    return {name: values[name] for name in ("input_ids", "attention_mask", *names)}


def floats(*shape):
    return lambda: {"x": torch.randn(2, *shape)}


def photograph():
    """Channels last in memory, as an image is after `permute`."""
    return {"x": torch.randn(2, 32, 32, 3).permute(0, 3, 1, 2)}


def text(model, config, pool, *names, **settings):
    def head(body, *inputs):
        named = dict(zip(("input_ids", "attention_mask", *names), inputs, strict=True))
        return pool(body(**named), named["attention_mask"])

    return Network(lambda: Headed(model(config(**settings)), head), partial(tokens, *names))


def signal(model, config, sample=photograph, **settings):
    return Network(lambda: Headed(model(config(**settings)), lambda body, x: body(x)[0]), sample)


def first(result, mask):
    return result[0]


def first_two(result, mask):
    return result[0], result[1]


def first_token(result, mask):
    return functional.normalize(result[0][:, 0], dim=1)


def masked_mean(result, mask):
    weights = mask.unsqueeze(-1).expand(result[0].size()).float()
    return functional.normalize((result[0] * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)


def mean_by_filling(result, mask):
    return result[0].masked_fill(~mask[..., None].bool(), 0.0).sum(1) / mask.sum(1)[..., None]


def max_by_assignment(result, mask):
    states = result[0].clone()
    states[mask.unsqueeze(-1).expand(states.size()) == 0] = -1e9
    return states.max(1)[0]


def last_token(result, mask):
    states = result[0]
    return functional.normalize(states[torch.arange(states.shape[0]), mask.sum(1) - 1], dim=1)


def last_token_by_gather(result, mask):
    index = (mask.sum(1) - 1)[:, None, None].expand(-1, 1, result[0].shape[2])
    return result[0].gather(1, index).squeeze(1)


def splade(result, mask):
    return (torch.log1p(torch.relu(result[0])) * mask.unsqueeze(-1)).max(1)[0]


def unmasked_mean(result, mask):
    return result[0].mean(1)


def final_position(result, mask):
    return result[0][:, -1]


def plain_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    parts = nn.ModuleList(
        [nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)]
    )
    return Headed(parts, lambda body, ids, mask: body[1](body[0](ids), src_key_padding_mask=mask == 0)[:, 0])


def bag_of_words():
    return Headed(nn.Embedding(VOCABULARY, WIDTH), lambda body, ids, mask: masked_mean([body(ids)], mask))


def text_cnn():
    def head(body, ids, mask):
        return masked_mean([body[1](body[0](ids).transpose(1, 2)).transpose(1, 2)], mask)

    return Headed(nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), nn.Conv1d(WIDTH, 8, 3, padding=1)]), head)


def recurrent(kind, **settings):
    return lambda: Headed(kind(4, 8, batch_first=True, **settings), lambda body, x: body(x)[0][:, -1])


def unet():
    def head(body, x):
        fine = body[0](x).relu()
        coarse = body[1](functional.max_pool2d(fine, 2)).relu()
        return body[2](torch.cat([fine, functional.interpolate(coarse, scale_factor=2, mode="bilinear")], 1))

    convolutions = [nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(8, 2, 1)]
    return Headed(nn.ModuleList(convolutions), head)


def small_cnn():
    layers = [nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.AvgPool2d(5), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(144, 3))


def linear_then(head):
    return Network(lambda: Headed(nn.Linear(6, 6), lambda body, x: head(body(x))), floats(6))


BERT = partial(text, hf.BertModel, hf.BertConfig, **ENCODER)
QWEN = partial(text, hf.Qwen3Model, hf.Qwen3Config, **DECODER)

NETWORKS = {
    "bert": BERT(first_two, "token_type_ids"),
    "bert-mean": BERT(masked_mean),
    "bert-max": BERT(max_by_assignment),
    "bert-eager": BERT(mean_by_filling, attn_implementation="eager"),
    "bert-reranker": text(
        hf.BertForSequenceClassification, hf.BertConfig, first, "token_type_ids", **ENCODER
    ),
    "bert-answers": text(hf.BertForQuestionAnswering, hf.BertConfig, first_two, **ENCODER),
    "splade": text(hf.BertForMaskedLM, hf.BertConfig, splade, **ENCODER),
    "distilbert": text(
        hf.DistilBertForSequenceClassification, hf.DistilBertConfig, first, **ENCODER, hidden_dim=WIDTH
    ),
    "xlm-roberta": text(hf.XLMRobertaForSequenceClassification, hf.XLMRobertaConfig, first, **ENCODER),
    "albert": text(hf.AlbertModel, hf.AlbertConfig, first_token, **ENCODER, embedding_size=16),
    "electra": text(hf.ElectraForTokenClassification, hf.ElectraConfig, first, **ENCODER, embedding_size=16),
    "mpnet": text(hf.MPNetModel, hf.MPNetConfig, masked_mean, **ENCODER),
    "deberta-v3": text(
        hf.DebertaV2ForSequenceClassification,
        hf.DebertaV2Config,
        first,
        **ENCODER,
        pooler_hidden_size=WIDTH,
        relative_attention=True,
        position_buckets=16,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    ),
    "modernbert": text(
        hf.ModernBertModel,
        hf.ModernBertConfig,
        masked_mean,
        **ENCODER | {"num_hidden_layers": 2},
        **SPECIAL_TOKENS,
        cls_token_id=1,
        sep_token_id=END_TOKEN,
        local_attention=8,
    ),
    "clip-text": text(hf.CLIPTextModelWithProjection, hf.CLIPTextConfig, first, **ENCODER, **SPECIAL_TOKENS),
    "t5-encoder": text(
        hf.T5EncoderModel,
        hf.T5Config,
        masked_mean,
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=16,
        d_ff=WIDTH,
        num_layers=1,
        num_heads=2,
        attn_implementation="eager",
    ),
    "gpt2": text(hf.GPT2Model, hf.GPT2Config, last_token_by_gather, **ENCODER, use_cache=False),
    "qwen3-embedding": QWEN(last_token),
    "llama": text(hf.LlamaForCausalLM, hf.LlamaConfig, first, **DECODER),
    "plain-encoder": Network(plain_encoder, tokens),
    "bag-of-words": Network(bag_of_words, tokens),
    "resnet": signal(
        hf.ResNetForImageClassification,
        hf.ResNetConfig,
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
    ),
    "regnet": signal(
        hf.RegNetForImageClassification,
        hf.RegNetConfig,
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        groups_width=4,
    ),
    "convnext": signal(
        hf.ConvNextForImageClassification,
        hf.ConvNextConfig,
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[1, 1],
    ),
    "vit": signal(hf.ViTForImageClassification, hf.ViTConfig, **VISION),
    "dinov2": signal(hf.Dinov2Model, hf.Dinov2Config, **VISION),
    "clip-vision": signal(hf.CLIPVisionModelWithProjection, hf.CLIPVisionConfig, floats(3, 32, 32), **VISION),
    "swin": signal(
        hf.SwinForImageClassification,
        hf.SwinConfig,
        image_size=32,
        embed_dim=8,
        depths=[2],
        num_heads=[2],
        window_size=4,
        attn_implementation="eager",
    ),
    "segformer": signal(
        hf.SegformerForSemanticSegmentation,
        hf.SegformerConfig,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[1, 1],
        decoder_hidden_size=8,
    ),
    "whisper-encoder": signal(
        lambda config: hf.WhisperModel(config).encoder,
        hf.WhisperConfig,
        floats(8, 32),
        vocab_size=VOCABULARY,
        **SPECIAL_TOKENS,
        num_mel_bins=8,
        d_model=24,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=WIDTH,
        max_source_positions=16,
    ),
    "wav2vec2": signal(
        hf.Wav2Vec2ForCTC,
        hf.Wav2Vec2Config,
        floats(400),
        **ENCODER,
        conv_dim=[8, 8],
        conv_stride=[5, 2],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    ),
    "unet": Network(unet, photograph),
    "small-cnn": Network(small_cnn, photograph),
    "lstm": Network(recurrent(nn.LSTM, bidirectional=True), floats(5, 4)),
    "gru": Network(recurrent(nn.GRU), floats(5, 4)),
    "per-row-gather": linear_then(lambda y: y[torch.arange(y.shape[0]), y.argmax(1)]),
    # These depend on their padding.
    "bert-unmasked-mean": BERT(unmasked_mean),
    "qwen3-final-position": QWEN(final_position),
    "text-cnn": Network(text_cnn, tokens),
    # These depend on their neighbours.
    "batch-centred": linear_then(lambda y: y - y.mean(0)),
    "batch-scaled": linear_then(lambda y: y / y.abs().max()),
}
