"""A small model for each op that has a rule. Capital letters are axes, each of which may be the batch."""

import numpy as np

SIZES = {"A": 2, "B": 3, "C": 4, "D": 6, "E": 5}
MS, ML = "com.microsoft.", "ai.onnx.ml."
CASES = []


def case(inputs, body, opset=21, outputs="y", **weights):
    CASES.append((inputs, body, opset, outputs.split(), weights))


def each(ops, inputs, body, prefix="", **options):
    for op in ops.split():
        case(inputs, body.replace("OP", prefix + op), **options)


def bytes_of(*shape, dtype="u1"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


X, CUBE, IMAGE = "float[A, B] x", "float[A, B, C] x", "float[A, B, C, D] x"
QUANTIZED = {"s": np.float32(0.5), "z": np.uint8(3)}

each(
    "Abs Ceil Floor IsNaN IsInf Neg Sqrt Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu "
    "HardSigmoid HardSwish LeakyRelu Log Mish Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
    "Softplus Softsign Tan Tanh ThresholdedRelu Identity Dropout Clip",
    X,
    "y = OP(x)",
)
case(X, "y = Swish(x)", 24)
each("Affine ScaledTanh ParametricSoftplus", X, "y = OP<alpha = 2.0, beta = 0.5>(x)", opset=9)
each("Gelu FastGelu QuickGelu", X, "y = OP(x)", MS)
case(X, f"y = {MS}BiasGelu(x, b)", b=(3,))
case("float[A, B, 320] x", f"y = {MS}BiasAdd(x, b, x)", b=(320,))
each(
    "Add Sub Mul Div Pow PRelu Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual",
    "float[A, B] x, float[A, 1] w",
    "y = OP(x, w)",
)
case("float[A, B] x, float[A, B] w", "y = Mod<fmod = 1>(x, w)")
case("float[A, B] x, float[A, B] w", "c = Less(x, w) y = Where(c, x, w)")
each("And Or Xor", X, "n = IsNaN(x) i = IsInf(x) f = Not(i) y = OP(n, f)")
each("BitwiseAnd BitwiseOr BitwiseXor", "int32[A, B] x", "n = BitwiseNot(x) y = OP(x, n)")
case("uint8[A, B] x", 'y = BitShift<direction = "LEFT">(x, k)', k=np.uint8(1))
case(X, "h = Cast<to = 10>(x) y = CastLike(h, x)")
case("string[A, B] x", 'j = StringConcat(x, x) y = RegexFullMatch<pattern = "a.*">(j)')
case("string[A] x", 'y = StringNormalizer<case_change_action = "UPPER", locale = "C.UTF-8">(x)')
for prefix in ("", MS):
    case(X, f"q = {prefix}QuantizeLinear(x, s, z) y = {prefix}DequantizeLinear(q, s, z)", **QUANTIZED)
    case(CUBE, f"y = {prefix}Trilu(x)")
    case("float[A, B, 4, 4] x, float[A, C, D, 2] g", f"y = {prefix}GridSample(x, g)")
    case(
        "uint8[A, 2, C, D] x",
        f"y = {prefix}QLinearConv(x, s, z, w, s, z, t, z)",
        w=bytes_of(3, 2, 1, 1),
        t=np.float32(9),
        **QUANTIZED,
    )
for options in ('mode = "cubic", padding_mode = "border"', 'mode = "nearest"', 'padding_mode = "border"'):
    case("float[A, B, 4, 4] x, float[A, C, D, 2] g", f"y = GridSample<{options}>(x, g)")
each("QLinearSigmoid QLinearLeakyRelu", "uint8[A, B] x", "y = OP(x, s, z, s, z)", MS, **QUANTIZED)
each("QLinearAdd QLinearMul", "uint8[A, B] x", "y = OP(x, s, z, x, s, z, s, z)", MS, **QUANTIZED)
case("uint8[A, B] x, bool[A, B] c", f"y = {MS}QLinearWhere(c, x, s, z, x, s, z, s, z)", **QUANTIZED)
case("uint8[A, B] x", f"y = {MS}QLinearConcat<axis = 1>(s, z, x, s, z, x, s, z)", **QUANTIZED)
case(
    "uint8[A, B] x",
    f"y = {MS}QLinearSoftmax<axis = 1, opset = 13>(x, s, z, t, z)",
    t=np.float32(1 / 256),
    **QUANTIZED,
)

# Shapes, slices and lookups.
case(CUBE, "s = Shape(x) f = Flatten(x) y = Reshape(f, s)")
case(X, "u = Unsqueeze(x, k) t = Transpose(u) y = Squeeze(t, k)", k=[1])
case(X, "s = Shape(x) c = ConstantOfShape(s) y = Add(x, c)")
case(X, "n = Size(w) k = Constant<value_int = 1>() r = Range(k, n, k) y = Gather<axis = 1>(x, r)", w=(3,))
each("Expand Tile", "float[A, 1, B] x", "y = OP(x, k)", k=[1, 2, 1])
case(CUBE, "y = Slice(x, k, e, k)", k=[1], e=[3])
case(CUBE, "a, b = Split<axis = 2, num_outputs = 2>(x) y = Concat<axis = 1>(b, a)")
case(
    X,
    """s = SplitToSequence<axis = 1>(x) p = SequenceAt(s, k) t = SequenceConstruct(p, x)
    y = ConcatFromSequence<axis = 1>(t)""",
    k=np.int64(1),
)
for mode in ("constant", "reflect", "edge", "wrap"):
    case(CUBE, f'y = Pad<mode = "{mode}">(x, k)', k=[0, 1, 0, 0, 1, 0])
case("int64[A, B] i", "y = Gather(w, i)", w=(3, 2))
case("float[A, B, C] x, int64[A, D, C] i", "y = GatherElements<axis = 1>(x, i)")
case("float[A, B, C] x, int64[A, D, 1] i", "y = GatherND<batch_dims = 1>(x, i)")
case(
    "float[A, B] x, int64[A, 1] i, float[A, 1] u", 'y = ScatterElements<axis = 1, reduction = "mul">(x, i, u)'
)
case("float[A, B] x, int64[A, 1] i, float[A, 1] u", "y = Scatter<axis = 1>(x, i, u)", 10)
case("float[A, B] x, float[1, B] u", "y = ScatterND(x, i, u)", i=[[1]])
case("int64[A, B] i", "y = OneHot(i, k, v)", k=np.int64(4), v=(2,))
case(
    "int64[A, B] i",
    f"y = {MS}GatherBlockQuantized<block_size = 16, bits = 8>(w, i, s)",
    w=bytes_of(3, 16),
    s=(3, 1),
)

# Products.
case("float[A, B, C] x, float[A, C, D] w", "y = MatMul(x, w)")
each("FusedMatMul TransposeMatMul", "float[A, B, C] x, float[A, D, C] w", "y = OP<transB = 1>(x, w)", MS)
case("float[A, B] x, float[B, C] w, float[A, C] c", "y = Gemm(x, w, c)")
case(X, f'y = {MS}FusedGemm<activation = "Relu">(x, w)', w=(3, 2))
case("float[A, B, C] x, float[A, D, C] w", 'y = Einsum<equation = "abc,adc->dab">(x, w)')
case("float[A, B] x, float[C, B] w", f'y = {MS}CDist<metric = "sqeuclidean">(x, w)')
case("uint8[A, B] x, uint8[B, C] w", "y = MatMulInteger(x, w)")
case("int16[A, B] x", f"y = {MS}MatMulInteger16(x, w)", w=bytes_of(3, 2, dtype="i2"))
case("uint8[A, B] x", f"y = {MS}MatMulIntegerToFloat(x, w, s, s)", w=bytes_of(3, 2), s=np.float32(0.5))
case("uint8[A, B] x", "y = QLinearMatMul(x, s, z, w, s, z, s, z)", w=bytes_of(3, 2), **QUANTIZED)
case("uint8[A, B] x", f"y = {MS}QGemm(x, s, z, w, s, z)", w=bytes_of(3, 2), **QUANTIZED)
for level in (0, 4):
    case(
        "float[A, B, 32] x",
        f"y = {MS}MatMulNBits<K = 32, N = 2, bits = 4, block_size = 32, accuracy_level = {level}>(x, w, s)",
        w=bytes_of(2, 1, 16),
        s=(2, 1),
    )
case(
    "float[A, 16] x",
    f"y = {MS}MatMulBnb4<K = 16, N = 2, block_size = 16, quant_type = 1>(x, w, s)",
    w=bytes_of(16),
    s=(2,),
)
case("float[A, B, 3, 3] x", "y = Det(x)")

# Work along an axis.
for axis in range(3):
    each(
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum "
        "ReduceLogSumExp",
        CUBE,
        "y = OP(x, k)",
        k=[axis],
    )
    each("ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization", CUBE, f"y = OP<axis = {axis}>(x)")
    each("CumSum CumProd", CUBE, "y = OP(x, k)", opset=26, k=np.int64(axis))
    case(CUBE, f"y, i = TopK<axis = {axis}>(x, k)", outputs="y i", k=[2])
each("Softmax LogSoftmax Hardmax", CUBE, "y = OP(x)", opset=11)
case(CUBE, "y = MeanVarianceNormalization<axes = [1]>(x)")
each("LayerNormalization RMSNormalization", CUBE, "y = OP(x, w)", opset=23, w=(4,))
case(CUBE, "y = SimplifiedLayerNormalization(x, w)", w=(4,))
each("SkipLayerNormalization SkipSimplifiedLayerNormalization", CUBE, "y = OP(x, x, w)", MS, w=(4,))
case(IMAGE, "y = BatchNormalization(x, w, w, w, v)", w=(3,), v=np.ones(3, "f"))
case(IMAGE, "y = InstanceNormalization(x, w, w)", w=(3,))
case(IMAGE, "y = GroupNormalization<num_groups = 3>(x, w, w)", w=(3,))
case(IMAGE, f"y = {MS}GroupNorm<groups = 2, activation = 0>(x, w, w)", w=(6,))
case(IMAGE, "y = LRN<size = 3>(x)")
case(IMAGE, "y = ImageScaler<bias = [1.0, 2.0, 3.0]>(x)", 9)

# Windows.
each("Conv ConvTranspose", IMAGE, "y = OP<pads = [1, 1, 1, 1]>(x, w)", w=(3, 3, 3, 3))
case(CUBE, "y = Conv<group = 3, pads = [2, 2]>(x, w)", w=(3, 1, 5))
case(IMAGE, f'y = {MS}FusedConv<activation = "Relu">(x, w, b, x)', w=(3, 3, 1, 1), b=(3,))
case("uint8[A, B, C, D] x", "y = ConvInteger(x, w)", w=bytes_of(2, 3, 2, 2))
each("MaxPool AveragePool LpPool", IMAGE, "y = OP<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)")
each("GlobalAveragePool GlobalMaxPool GlobalLpPool", IMAGE, "y = OP(x)")
case("uint8[A, B, C, D] x", f"y = {MS}QLinearAveragePool<kernel_shape = [2, 2]>(x, s, z, s, z)", **QUANTIZED)
case("uint8[A, B, C, D] x", f"y = {MS}QLinearGlobalAveragePool(x, s, z, s, z)", **QUANTIZED)
case(IMAGE, "s = SpaceToDepth<blocksize = 2>(x) y = DepthToSpace<blocksize = 2>(s)")
for scales in ([1, 2], [2, 1], [1, 1, 2], [1, 1, 1, 2], [1, 1, 2, 2], [1, 2, 1, 1], [1, 1, 1, 1, 2]):
    inputs, factors = f"float[{', '.join('ABCDE'[: len(scales)])}] x", np.float32(scales)
    for mode in ("nearest", "linear", "cubic"):
        for options in ("", ', coordinate_transformation_mode = "align_corners"', ", antialias = 1"):
            case(inputs, f'y = Resize<mode = "{mode}"{options}>(x, "", k)', k=factors)
        case(inputs, f'y = Upsample<mode = "{mode}">(x, k)', 9, k=factors)
for length in (4, 6):
    case(f"float[A, B, {length}, 1] x", "y = DFT(x)")
    case(f"float[A, {length}, B, 2] x", 'y = DFT<inverse = 1>(x, "", k)', k=np.int64(1))
    case("float[A, 12, 1] x", "y = STFT(x, k, w)", k=np.int64(2), w=(length,))
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    for lengths in ('""', "n"):
        case(
            "float[B, A, C] x, int32[A] n, float[2, A, 2] h",
            f'y, last = {op}<hidden_size = 2, direction = "bidirectional">(x, w, r, "", {lengths}, h)',
            outputs="y last",
            w=(2, 2 * gates, 4),
            r=(2, 2 * gates, 2),
        )
case("float[B, A, C] x, int64[A] n", "y = ReverseSequence(x, n)")

# Attention.
TOKENS = "float[A, B, 4] x, int32[A, B] m"
case(TOKENS, f"y = {MS}Attention<num_heads = 2>(x, w, b, m)", w=(4, 12), b=(12,))
case("float[A, B, 4] x, int32[A] n", f"y = {MS}Attention<num_heads = 2>(x, w, b, n)", w=(4, 12), b=(12,))
case(
    "uint8[A, B, 4] x",
    f"y = {MS}QAttention<num_heads = 2>(x, w, b, s, s)",
    w=bytes_of(4, 12),
    b=(12,),
    s=np.float32(0.1),
)
case(TOKENS, f'y = {MS}MultiHeadAttention<num_heads = 2>(x, x, x, "", m)')
case("float[A, B, 4] q, float[A, D, 4] x", f"y = {MS}MultiHeadAttention<num_heads = 2>(q, x, x)")
case("float[A, 2, B, 4] q, float[A, 2, D, 4] x, float[A, 1, B, D] m", "y = Attention(q, x, x, m)", 23)
case("float[A, B, 4] x", "y = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, x, x)", 23)
case(
    "int32[A, B] i",
    f'y, n = {MS}EmbedLayerNormalization(i, "", w, w, "", g, g, i)',
    outputs="y n",
    w=(9, 4),
    g=(4,),
)
case("float[A, 2, B, 4] x, int64[A, B] i", "y = RotaryEmbedding(x, w, w, i)", 23, w=(9, 2))
case("float[A, 2, B, 4] x, int64[A, B] i", f"y = {MS}RotaryEmbedding(x, i, w, w)", w=(9, 2))
for rotary, tables in ((0, ""), (1, ", w, w")):
    case(
        "float[A, B, 32] q, float[A, B, 16] x, int32[A] n",
        f"""y, keys, values = {MS}GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = {rotary}>
            (q, x, x, "", "", n, k{tables})""",
        outputs="y keys values",
        k=np.int32(3),
        w=(9, 8),
    )
    case(
        "float[A, 1, 32] q, float[A, 1, 16] x, float[A, 1, 2, 16] past, int32[A] n",
        f"""y, keys, values = {MS}GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = {rotary}>
            (q, x, x, past, past, n, k{tables})""",
        outputs="y keys values",
        k=np.int32(3),
        w=(9, 8),
    )

# Control flow.
case(
    X,
    """y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
        else_branch = b () => (float[] q) { q = Abs(x) }>""",
    c=np.True_,
)
case(
    X,
    """y = Loop(k, c, x) <body = round (int64 i, bool on, float[] old) => (bool again, float[] new) {
        again = Identity(on) new = Mul(old, x) }>""",
    k=np.int64(2),
    c=np.True_,
)
case(
    "float[A, B] x, float[C, A, B] items",
    """last, y = Scan(x, items) <num_scan_inputs = 1, body = round (float[] old, float[] item)
        => (float[] new, float[] out) { new = Mul(old, item) out = Neg(new) }>""",
)

# Classical models.
case("int64[A, B] i", f"y = {ML}LabelEncoder<keys_int64s = [1], values_floats = [2.0]>(i)")
case("int64[A, B] i", f'y = {ML}CategoryMapper<cats_int64s = [1], cats_strings = ["a"]>(i)')
case("int64[A, B] i", f"y = {ML}OneHotEncoder<cats_int64s = [1, 2]>(i)")
case("int32[A, B] i", f"y = {MS}MurmurHash3<positive = 0>(i)")
case(X, f"y = {ML}Binarizer(x)")
case(X, f"y = {ML}Scaler<scale = [1.0, 2.0, 3.0], offset = [1.0, 2.0, 3.0]>(x)")
case(X, f"y = {ML}Imputer<imputed_value_floats = [1.0, 2.0, 3.0], replaced_value_float = nan>(x)")
for norm in ("MAX", "L1", "L2"):
    case(X, f'y = {ML}Normalizer<norm = "{norm}">(x)')
case(X, f"y = {ML}ArrayFeatureExtractor(x, k)", k=[2, 0])
case(X, f"y = {ML}FeatureVectorizer<inputdimensions = [2, 4]>(x, x)")
case(X, f"y = {ML}ZipMap<classlabels_int64s = [1, 2, 3]>(x)")
SIX = "[1.0, -2.0, 3.0, 0.5, 1.0, -1.0]"
SVM = f"""kernel_type = "RBF", kernel_params = [0.5, 0.0, 3.0], support_vectors = {SIX},
    coefficients = [1.0, -1.0], rho = [0.1]"""
TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
    X_treeids = [0, 0], X_nodeids = [1, 2], X_ids = [0, 1], X_weights = [1.0, 2.0]"""
for transform in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"):
    ending = f'post_transform = "{transform}">(x)'
    linear = f"coefficients = {SIX}, intercepts = [0.0, 1.0], {ending}"
    case(X, f"y, p = {ML}LinearClassifier<classlabels_ints = [0, 1], {linear}", outputs="y p")
    case(X, f"y = {ML}LinearRegressor<targets = 2, {linear}")
    case(
        X,
        f"y, p = {ML}SVMClassifier<classlabels_ints = [0, 1], vectors_per_class = [1, 1], {SVM}, {ending}",
        outputs="y p",
    )
    case(
        X,
        f"y, p = {ML}TreeEnsembleClassifier<classlabels_int64s = [0, 1], "
        f"{TREE.replace('X_', 'class_')}, {ending}",
        outputs="y p",
    )
    case(X, f"y = {ML}TreeEnsembleRegressor<n_targets = 2, {TREE.replace('X_', 'target_')}, {ending}")
case(X, f"y = {ML}SVMRegressor<n_supports = 2, {SVM}>(x)")
case(
    X,
    f"""y = {ML}TreeEnsemble<n_targets = 1, tree_roots = [0], nodes_featureids = [1],
        nodes_modes = uint8[1] {{0}},
        nodes_splits = float[1] {{0}}, nodes_truenodeids = [0], nodes_trueleafs = [1],
        nodes_falsenodeids = [1], nodes_falseleafs = [1],
        leaf_targetids = [0, 0], leaf_weights = float[2] {{1, 2}}>(x)""",
)
case(
    "int64[A, B] i",
    """y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
        ngram_counts = [0, 1], ngram_indexes = [0, 1, 2], pool_int64s = [1, 1, 2, 2, 1]>(i)""",
)
