"""The ops of ai.onnx.ml and the text ops, as scikit-learn and boosted-tree converters write them."""

from functools import reduce

from opserve.runtime.graphs.proof.facts import ONE, Axis, Refusal, Shape, TensorFact, volume
from opserve.runtime.graphs.proof.rules.layout import reshaped
from opserve.runtime.graphs.proof.sizes import Size, Trait, fresh
from opserve.runtime.graphs.proof.step import MICROSOFT, ML, NodeVisit, match, mix, mixed, rule


def _samples(step: NodeVisit, index: int = 0) -> Axis:
    """The axis of samples of a feature matrix. A vector is one sample."""
    axes = step.axes(index)
    if len(axes) == 1:
        mix(axes[0], why="reads a vector as the features of one sample")
        return ONE
    mix(*axes[1:], why="reads the batch axis as features")
    return axes[0]


def _length(step: NodeVisit, *names: str) -> int:
    """The length of whichever of these list attributes is set, without copying it."""
    found = [step.attributes[name] for name in names if name in step.attributes]
    return sum(len(attribute.ints) + len(attribute.floats) + len(attribute.strings) for attribute in found)


@rule("LabelEncoder CategoryMapper Binarizer", ML)
@rule("MurmurHash3", MICROSOFT)
def each_element(step: NodeVisit) -> list[Shape]:
    return [step.axes(0)]


@rule("Scaler Imputer Normalizer", ML)
def each_sample(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    lists = ("scale", "offset", "imputed_value_floats", "imputed_value_int64s")
    if step.op != "Normalizer" and all(_length(step, name) <= 1 for name in lists):
        return [axes]
    samples = _samples(step)
    return [mixed(*axes) if len(axes) == 1 else (samples, *mixed(*axes[1:]))]


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", ML)
def classifier(step: NodeVisit) -> list[Shape]:
    samples = _samples(step)
    classes = _length(step, "classlabels_ints", "classlabels_int64s", "classlabels_strings")
    width: Size = classes
    if step.op == "SVMClassifier" or classes < 2:
        width = classes if classes > 1 and _length(step, "prob_a") else fresh()
    elif step.op == "LinearClassifier" and _length(step, "intercepts") not in (classes, int(classes == 2)):
        width = fresh()
    return [(samples,), (samples, Axis(width))]


@rule("LinearRegressor SVMRegressor TreeEnsembleRegressor TreeEnsemble", ML)
def regressor(step: NodeVisit) -> list[Shape]:
    return [(_samples(step), Axis(step.attr("n_targets") or step.attr("targets") or 1))]


@rule("ZipMap", ML)
def zip_map(step: NodeVisit) -> list[Shape]:
    """A list of one map for each row, which is served as the matrix that it was made from."""
    return [(_samples(step), Axis(step.axes(0)[-1].size))]


@rule("OneHotEncoder", ML)
def one_hot_encoder(step: NodeVisit) -> list[Shape]:
    return [(*step.axes(0), Axis(_length(step, "cats_int64s", "cats_strings")))]


@rule("ArrayFeatureExtractor", ML)
def feature_extractor(step: NodeVisit) -> list[Shape]:
    *outer, features = step.axes(0)
    mix(features, why="picks rows by their position in the batch")
    picks = step.data(1)
    (flat,) = reshaped(TensorFact(step.axes(1)), [volume(picks.shape)], step.goal).shape
    return [(*(outer or [ONE]), flat)]


@rule("FeatureVectorizer", ML)
def feature_vectorizer(step: NodeVisit) -> list[Shape]:
    samples = reduce(match, (_samples(step, index) for index in range(len(step.inputs))))
    return [(samples, Axis(sum(step.attr("inputdimensions"))))]


@rule("TfIdfVectorizer")
def tf_idf(step: NodeVisit) -> list[Shape]:
    samples, terms = _samples(step), Axis(max(step.attr("ngram_indexes")) + 1)
    return [(terms,) if len(step.axes(0)) == 1 else (samples, terms)]


@rule("StringNormalizer")
def string_normalizer(step: NodeVisit) -> list[Shape]:
    *outer, words = step.axes(0)
    # The op takes [C] or [1, C], and no other number of rows.
    mix(*outer, why="takes only one row")
    if not _length(step, "stopwords"):
        return [(*outer, words)]
    mix(words, why="drops stop words, so its size depends on the data")
    return [(*outer, Axis(fresh(traits=Trait.BY_DATA)))]


@rule("StringSplit")
@rule("Tokenizer", MICROSOFT)
def tokenizer(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    if not step.peek(0).shared:
        raise Refusal("pads each row to the most tokens found in any row")
    return [(*axes, Axis(fresh(traits=Trait.BY_DATA))), axes]
