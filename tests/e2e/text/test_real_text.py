"""Real models, called through unmodified clients, against sentence-transformers and transformers."""

import importlib.util
import os
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest

from benchmarks import assets, hub_models
from tests.harness import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not importlib.util.find_spec("sentence_transformers"), reason="needs the `exports` extra"
    ),
]
os.environ |= {"LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

E5, SENTIMENT = "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A short query",
    "  Déjà vu in 東京, with 🙂 and a [SEP] inside\n",
    "",
    "What a dreadful, tedious film.",
    *(topics[name][:size] for name, size in (("assert", 200), ("lambda", 400), ("while", 600))),
]
LONG = topics["class"]


def first_token_embedder(folder):
    """E5's weights with the pooling of BGE, as sentence-transformers saves them and PyTorch exports them."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    from benchmarks.exporting import export

    body = Transformer(E5, max_seq_length=200)
    modules = [body, Pooling(384, "cls")]
    SentenceTransformer(modules=modules, prompts={"query": "query: "}, default_prompt_name="query").save(
        str(folder)
    )
    tokens = body.tokenizer(["a text", "a text that is longer"], padding=True, return_tensors="pt")
    sample = {name: tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    export(body.model, sample, folder / "model.onnx")


@pytest.fixture(scope="module")
def first_token():
    return assets.cached("e5-first-token", first_token_embedder)


@pytest.fixture(scope="module")
def served(first_token, tmp_path_factory):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    root = tmp_path_factory.mktemp("text")
    for name, repository, model in (
        ("ranker", assets.RERANKER, assets.reranker()),
        ("sentiment", SENTIMENT, hub_models.exported(SENTIMENT, "text-classifier")),
    ):
        AutoTokenizer.from_pretrained(repository).save_pretrained(root / name)
        shutil.copy(hf_hub_download(repository, "config.json"), root / name)
        (root / name / "model.onnx").symlink_to(model)
    paths = "hf://Xenova/all-MiniLM-L6-v2", first_token, root
    cache = {"XDG_CACHE_HOME": str(assets.CACHE / "user")}
    with Server(*paths, "--pooling", "mean", "--api-key", "key", "--no-profiling", env=cache) as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


def test_openai_gets_the_vectors_of_sentence_transformers(served):
    import openai
    from sentence_transformers import SentenceTransformer

    client, name = openai.OpenAI(base_url=f"{served.url}/v1", api_key="key"), "all-MiniLM-L6-v2"
    assert name in [each.id for each in client.models.list()]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
    for more in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model=name, input=TEXTS, **more)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="at most 512"):
        client.embeddings.create(model=name, input=LONG)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").embeddings.create(model=name, input="a")
    assert served.batching(name)["trimming"]


def test_langchain_gets_the_folders_pooling_prompt_and_limit(served, first_token):
    from langchain_openai import OpenAIEmbeddings
    from sentence_transformers import SentenceTransformer

    name = first_token.name
    assert served.patch(f"/v2/models/{name}/task", json={"truncate": True}).json()["pooling"] == "cls"
    client = OpenAIEmbeddings(
        model=name, base_url=f"{served.url}/v1", api_key="key", check_embedding_ctx_length=False
    )
    expected = SentenceTransformer(str(first_token)).encode([*TEXTS, LONG])
    np.testing.assert_allclose(client.embed_documents([*TEXTS, LONG]), expected, atol=1e-4)
    assert served.batching(name)["trimming"]


@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_cohere_gets_the_scores_of_a_cross_encoder(served, kind):
    import cohere
    from sentence_transformers import CrossEncoder
    from torch import nn

    query, documents = "How is an anonymous function written?", [*TEXTS, LONG]
    pairs = [(query, each) for each in documents]
    expected = CrossEncoder(assets.RERANKER).predict(pairs, activation_fn=nn.Sigmoid(), batch_size=1)
    client = getattr(cohere, kind)(api_key="key", base_url=served.url)
    reply = client.rerank(model="ranker", query=query, documents=documents)
    best = np.argsort(-expected)
    assert [each.index for each in reply.results] == best.tolist()
    np.testing.assert_allclose([each.relevance_score for each in reply.results], expected[best], rtol=1e-3)
    assert f"[{len(TEXTS)}] were cut" in reply.meta.warnings[0]


def test_a_classifier_gives_the_labels_and_scores_of_transformers(served):
    from transformers import pipeline

    expected = pipeline("text-classification", SENTIMENT, top_k=2)(TEXTS)
    reply = served.post("/v1/models/sentiment:predict?top_k=2", json={"instances": TEXTS})
    assert reply.json()["predictions"] == [
        [{"label": each["label"], "score": pytest.approx(each["score"], abs=1e-4)} for each in row]
        for row in expected
    ]
