"""The options of the torch functions that convert."""

REQUIRED = object()

# Each function's arguments after the input, in order, with their defaults.
SIGNATURES: dict[str, dict[str, object]] = {
    **{name: {} for name in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh", "sin")},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "softmax": {"dim": REQUIRED},
    "log_softmax": {"dim": REQUIRED},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "squeeze": {"dim": None},
    "dropout": {"p": 0.5, "training": True},
    "detach": {},
}
