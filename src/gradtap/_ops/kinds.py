"""The one table of ops' traits: families of kinds that are alike in some way. A kind is a `Spelling.kind`."""


def family(names: str) -> frozenset[str]:
    """Names split at spaces; `?` stands for 1, 2 and 3."""
    return frozenset(name.replace("?", str(n)) for name in names.split() for n in (1, 2, 3))


# By what they do to a gradient

RESHAPES = family(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT movedim contiguous "
    "clone alias ravel flip roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle unsafe_view atleast_?d"
)
CASTS = family("to type type_as float double half bfloat16 cpu cuda to_copy")
COPIES = family("expand expand_as broadcast_to repeat tile repeat_interleave")
SELECTIONS = family(
    "index slice select narrow gather index_select masked_select take take_along_dim diagonal as_strided"
)
SPLITS = family("split chunk unbind split_with_sizes tensor_split")
JOINS = family("cat stack hstack vstack dstack")
ROUTERS = family("max min amax amin topk max_pool?d adaptive_max_pool?d")
AVERAGE_POOLS = family("avg_pool?d adaptive_avg_pool?d")
MATRIX_PRODUCTS = family("matmul mm bmm mv dot addmm addmv baddbmm einsum tensordot outer")
CONVOLUTIONS = family("conv?d conv_transpose?d convolution")
NORMALISATIONS = family("layer_norm batch_norm group_norm instance_norm rms_norm")
SMOOTH_RELUS = family("gelu silu mish elu selu celu softplus hardswish prelu")
CLAMPS = family("clamp clamp_min clamp_max hardtanh relu6")
DROPOUTS = family("dropout dropout?d")
LOSSES = family(
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
RECURRENT_LAYERS = family("lstm gru rnn_tanh rnn_relu")
RECURRENT_CELLS = family("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
RECURRENT = RECURRENT_LAYERS | RECURRENT_CELLS
ATTENTION = family("scaled_dot_product_attention multi_head_attention_forward")
STEPS = family("round floor ceil trunc sign sgn")
SAMPLERS = family("normal bernoulli poisson")

# By what they read and write

QUERIES = family(  # they read no value
    "size dim ndimension numel nelement stride storage_offset len hash repr format dir element_size data_ptr "
    "get_device is_contiguous is_floating_point is_complex is_inference is_pinned is_shared is_view is_conj is_neg "
    "untyped_storage storage set_grad_enabled requires_grad retain_grad has_compatible_shallow_copy_type parse_to "
    "reduce_ex deepcopy setstate result_type"
)
NOTED_QUERIES = family("set_grad_enabled requires_grad set_requires_grad retain_grad repr format")
VALUE_ATTRIBUTES = family("T mT H mH real imag data set_data")  # all other attributes are queries
SHAPE_ONLY = family(  # their result has no value of their operand's
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty "
    "new_empty_strided new_full"
)
FIRST_ONLY = family("to type_as view_as expand_as reshape_as")  # the second operand gives only a dtype or a shape
OVERWRITES = family("copy fill zero normal uniform bernoulli kaiming_uniform constant")  # in place, without reading
DETACHES = family("detach data")
COPIES_TO_LEAF = family("tensor new_tensor asarray")
TO_NUMPY = family("numpy __array__")
ESCAPES = TO_NUMPY | family("item tolist __float__ __int__ __index__ __complex__")  # their result is no tensor

# By what they do to a forward's values

REDUCTIONS = family("mean sum var std var_mean std_mean norm max min amax amin median logsumexp nanmean nansum")
REGRESSION_LOSSES = family("mse_loss l1_loss smooth_l1_loss huber_loss")
