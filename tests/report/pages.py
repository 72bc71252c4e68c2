"""Finding things on a page that a browser has open."""

from bigfkc.report.points import SIDE

HOSTILE = '</script><img src=x onerror="alert(1)">{{ 1 }}'


def data_of(page):
    return page.evaluate("JSON.parse(document.getElementById('data').textContent)")


def picture(page, viewer="points"):
    return page.evaluate(f"document.querySelector('#{viewer} canvas').toDataURL()")


def place_on(page, viewer, across, down):
    """In the window, after scrolling the canvas to its middle."""
    canvas = page.locator(f"#{viewer} canvas")
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    canvas.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box = canvas.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def place_of_row(page, row):
    """On a map that is not zoomed."""
    points = data_of(page)["points"]
    i = points["rows"].index(row)
    return place_on(page, "points", points["x"][i] / SIDE, 1 - points["y"][i] / SIDE)


def card(page, cluster):
    return page.locator(f".cards:visible .card[data-cluster='{cluster}']")
