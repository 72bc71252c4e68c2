"""The scikit-learn face."""

from bigfkc.estimators.named import OKFCM, FuzzyKernelClustering, RseKFCM, RseRFCMK, SpKFCM, SpRFCMK

# For sklearn.utils.estimator_checks.check_estimator. Every other check passes.
EXPECTED_FAILED_CHECKS = dict.fromkeys(
    ["check_estimator_sparse_array", "check_estimator_sparse_matrix"],
    "the check takes any estimator with predict_proba for a classifier, and reads its classifier tags",
)

__all__ = [
    "EXPECTED_FAILED_CHECKS",
    "OKFCM",
    "FuzzyKernelClustering",
    "RseKFCM",
    "RseRFCMK",
    "SpKFCM",
    "SpRFCMK",
]
