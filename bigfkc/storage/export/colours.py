"""The clusters' colours, which the report and an exported map share."""

from colorsys import hsv_to_rgb

# Tableau's ten and a darker shade of each, without the greys, since grey stands for uncertainty.
_FIRST = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 bcbd22 17becf "
    "7a8ba2 b28354 6a9c61 b26a69 8a7b95 896d68 ad7f93 999963 6f99a0"
)


def palette(n_clusters: int) -> list[str]:
    """As #rrggbb. Later hues are a golden angle apart."""
    colours = _FIRST.split()[:n_clusters]
    for i in range(len(colours), n_clusters):
        shade = hsv_to_rgb(i * 0.618034 % 1, 0.55 + 0.35 * (i % 2), 0.9 - 0.17 * (i % 3))
        colours.append(bytes(round(255 * part) for part in shade).hex())
    return [f"#{colour}" for colour in colours]
