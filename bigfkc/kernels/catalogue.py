"""The kernels that `--kernel` can name."""

from bigfkc.kernels.base import Kernel
from bigfkc.kernels.classic import Gaussian, Laplacian, Polynomial
from bigfkc.kernels.features import Cosine, Linear
from bigfkc.kernels.graph.kernel import Graph

KERNELS: dict[str, type[Kernel]] = {
    "graph": Graph,
    "rbf": Gaussian,
    "linear": Linear,
    "cosine": Cosine,
    "polynomial": Polynomial,
    "laplacian": Laplacian,
}
