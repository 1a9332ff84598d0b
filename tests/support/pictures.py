"""What is on a page of explorers, for a browser to look at."""

# Whether so many charts are drawn, each with marks of its own within its axes, and within its column.
ALL_DRAWN = """count => {
    const plots = [...document.querySelectorAll('.js-plotly-plot')].filter(each => each.offsetHeight);
    const hasMarks = plot => plot.querySelector('.hm image, .scatterlayer .point, .scatterlayer .js-line, .bars');
    const room = plot => plot.closest('.jp-OutputArea-output').clientWidth;
    const fits = plot => plot.querySelector('.main-svg').clientWidth <= room(plot);
    return plots.length == count && plots.every(plot => hasMarks(plot) && fits(plot));
}"""


def await_charts(page, count):
    page.wait_for_function(ALL_DRAWN, arg=count, polling=200)
    assert page.locator(".wb-explorer [role=alert]").all_inner_texts() == []


def button(within, name):
    return within.locator(".jupyter-button", has_text=name).first


def choose(within, control, option):
    within.get_by_label(control, exact=True).first.select_option(label=option)


def enter(within, control, text):
    box = within.get_by_label(control, exact=True).first
    box.fill(text)
    box.press("Tab")


def click_on(page, label):
    """plotly takes its clicks on a layer above the marks."""
    label.scroll_into_view_if_needed()
    box = label.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 5)
    page.mouse.click(box["x"] + 3, box["y"] + 6, delay=150)
