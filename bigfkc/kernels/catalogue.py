"""The kernels that `--kernel` can name. The graph kernel is learned by a core of its own."""

from bigfkc.kernels.base import Kernel
from bigfkc.kernels.classic import Gaussian, Laplacian, Polynomial
from bigfkc.kernels.features import Cosine, Linear

KERNELS: dict[str, type[Kernel]] = {
    "rbf": Gaussian,
    "linear": Linear,
    "cosine": Cosine,
    "polynomial": Polynomial,
    "laplacian": Laplacian,
}
