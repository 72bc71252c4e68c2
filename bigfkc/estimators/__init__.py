"""The scikit-learn face."""

from bigfkc.estimators.named import OKFCM, FuzzyKernelClustering, RseKFCM, RseRFCMK, SpKFCM, SpRFCMK

__all__ = ["OKFCM", "FuzzyKernelClustering", "RseKFCM", "RseRFCMK", "SpKFCM", "SpRFCMK"]
