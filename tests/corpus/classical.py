"""Models that do not come from PyTorch: boosted trees, scikit-learn pipelines and a fused decoder."""

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType as BoosterInput
from skl2onnx.common.data_types import StringTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from tests.corpus.requests import VOCABULARY, WORDS

FEATURES = np.random.default_rng(0).standard_normal((200, 6), np.float32)
CLASSES = FEATURES[:, :3].argmax(1)
BOOSTER_INPUTS = [("x", BoosterInput([None, 6]))]


def light_gbm():
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(FEATURES, CLASSES)
    return onnxmltools.convert_lightgbm(model, initial_types=BOOSTER_INPUTS)


def xg_boost():
    model = xgboost.XGBClassifier(n_estimators=5).fit(FEATURES, CLASSES)
    return onnxmltools.convert_xgboost(model, initial_types=BOOSTER_INPUTS)


def random_forest():
    return skl2onnx.to_onnx(RandomForestClassifier(5, random_state=0).fit(FEATURES, CLASSES), FEATURES[:1])


def tf_idf(shape, **settings):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, 6)) for _ in CLASSES]
    model = make_pipeline(TfidfVectorizer(**settings), LogisticRegression()).fit(texts, CLASSES)
    return skl2onnx.to_onnx(model, initial_types=[("text", StringTensorType(shape))])


def grouped_query_decoder():
    """The attention and its mask arithmetic, in the form that onnxruntime's model builder gives them."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
        decoder (int64[batch, length] input_ids, int64[batch, total] attention_mask)
            => (float[batch, length, 32] states) {
            one = Constant<value_ints=[1]>()
            second = Constant<value_int=1>()
            counts = ReduceSum(attention_mask, one)
            lasts = Sub(counts, one)
            lasts32 = Cast<to=6>(lasts)
            shape = Shape(attention_mask)
            total = Gather(shape, second)
            total32 = Cast<to=6>(total)
            query = Gather(queries, input_ids)
            key = Gather(keys, input_ids)
            value = Gather(values, input_ids)
            states, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads=2, kv_num_heads=1>(query, key, value, "", "", lasts32, total32)
        }""")
    random = np.random.default_rng(0)
    for name, width in {"queries": 32, "keys": 16, "values": 16}.items():
        table = random.standard_normal((VOCABULARY, width), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    return model


CLASSICAL = {
    "lightgbm": light_gbm,
    "xgboost": xg_boost,
    "random-forest": random_forest,
    "tf-idf": lambda: tf_idf([None, 1]),
    "tf-idf-pairs": lambda: tf_idf([None], ngram_range=(1, 2)),
    "grouped-query-attention": grouped_query_decoder,
}
