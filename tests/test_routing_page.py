"""The routing page in a browser, with real keys, a real mouse and the Back button.

The routes are planted: in layer L, token T goes to experts T + L, T + L + 1 and so on, with weights that name L.
"""

import itertools
import re

import numpy as np
import pytest

from lm_core.data.spelling import label
from lm_core.data.tokenizer import byte_pair_tokenizer
from moe_lm.analysis.excerpts import excerpt
from moe_lm.analysis.page import render_page
from moe_lm.analysis.routes import Routes
from moe_lm.analysis.statistics import routing_figures
from tests.browser import LAPTOP, chromium

BYTES = byte_pair_tokenizer([], 257)
MARKUP = '</script><!--<img src=x onerror="document.title=1">{{ 7*7 }}'
NAMES = [MARKUP, "$x$", "_hidden", "Русский 🙂", "items"]
TEXT = f"ab é🙂 да\ncd {MARKUP}\t&amp;"
TOKENS = np.array(BYTES.encode([TEXT])[0])
SPARSE = [1, 4, 5]


def planted_figures(num_experts, layers, names, top_k=2):
    experts = (TOKENS[:, None, None] + np.array(layers)[:, None] + np.arange(top_k)) % np.reshape(num_experts, (-1, 1))
    weights = np.broadcast_to((50 + np.array(layers)[:, None] - 5 * np.arange(top_k)) / 100, experts.shape)
    routes = Routes(TOKENS, np.arange(len(TOKENS)) > 0, experts, weights)
    # Each further domain lacks a few more tokens, so that their shares differ.
    by_domain = {name: routes.select(slice(5 * place, None)) for place, name in enumerate(names)}
    sizes = {name: {"tokens": len(part.tokens), "available_tokens": 500} for name, part in by_domain.items()}
    figures = routing_figures(by_domain, num_experts, lambda token: label(BYTES, token), layers)
    return figures | {"domains": sizes}, routes


def planted_page(num_experts=8, layers=SPARSE, names=NAMES[1:3], top_k=2, edit=lambda figures: None):
    figures, routes = planted_figures(num_experts, layers, names, top_k)
    edit(figures)
    pieces = excerpt(routes, BYTES, list(range(len(layers))))
    return render_page(MARKUP, figures, layers, dict.fromkeys(names, pieces))


def first_experts(layer, num_experts=8):
    """For each character, the first expert of each of its bytes."""
    return [",".join(str((token + layer) % num_experts) for token in ids) for ids in BYTES.encode(list(TEXT))]


def tooltip_of(character, layer, num_experts=8):
    [[token]] = BYTES.encode([character])
    first, second = (token + layer) % num_experts, (token + layer + 1) % num_experts
    return f"Layer {layer} {label(BYTES, token)} {first} 0.{50 + layer} {second} 0.{45 + layer}"


def test_every_layer_is_named_by_the_models_own_number():
    figures, _ = planted_figures(8, SPARSE, ["a", "b"])
    page = render_page("title", figures, [4], {})
    assert set(re.findall(r"Layer (\d+)", page)) == {"4"}
    assert re.findall(r'y="209"[^>]*>(\d+)<', page) == ["1", "4", "5"] * 4
    shares = [100 * np.mean(expert == (TOKENS + 4) % 8) for expert in range(8)]
    assert re.findall(r'data-shares="([\d.]+)%', page)[:8] == [f"{share:.2f}" for share in shares]


def test_layers_with_fewer_experts_are_drawn_with_their_own_even_share():
    page = planted_page([4, 8, 8])
    assert "3 sparse layers of 4 to 8 experts" in page
    heights = [float(height) for height in re.findall(r'uniform" style="bottom:([\d.]+)%', page)[:3]]
    assert heights == pytest.approx([2 * heights[1], heights[2], heights[1]], abs=0.2)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML in a window. The test fails if the page logs an error or asks for any other file."""
    context, problems = browser.new_context(viewport=LAPTOP), []

    def open_(html, **window):
        (path := tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size(LAPTOP | window)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request))
        page.goto(path.as_uri())
        return page

    yield open_
    context.close()
    assert not problems


def each(page, selector, expression):
    """The JavaScript expression's value for each visible element `e`."""
    return page.eval_on_selector_all(selector, f"all => all.filter(e => e.checkVisibility()).map(e => {expression})")


def painted(page):
    return each(page, "#excerpts figure:first-child .token", "e.dataset.experts")


def tooltip(page):
    return " ".join(page.inner_text("#tip").split()) if page.is_visible("#tip") else None


def tab_to(page, selector, most=12):
    for _ in range(most):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"{most} presses of Tab did not reach {selector}.")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def text_boxes(page, selector):
    """Where each element's text itself is drawn, whatever the size of the element."""
    return each(page, selector, "(r => (r.selectNodeContents(e), r.getBoundingClientRect().toJSON()))(new Range())")


def assert_apart(boxes, gap):
    assert len(boxes) > 3
    for a, b in itertools.combinations(boxes, 2):
        on_one_line = a["top"] < b["bottom"] and b["top"] < a["bottom"]
        assert not on_one_line or max(a["left"] - b["right"], b["left"] - a["right"]) >= gap, (a, b)


def assert_on_screen(page, selector):
    [box], window = each(page, selector, "e.getBoundingClientRect().toJSON()"), page.viewport_size
    assert 0 <= box["top"] < box["bottom"] <= window["height"]
    assert 0 <= box["left"] < box["right"] <= window["width"]


@pytest.mark.slow
def test_users_text_stays_text_and_the_controls_work(show):
    page = show(planted_page(names=NAMES))
    assert (each(page, "#domains bdi", "e.textContent"), page.title()) == (NAMES, f"Routing in {MARKUP}")
    assert each(page, ".excerpt", "e.textContent") == [TEXT.replace("\n", "↵\n")] * 5
    assert painted(page) == first_experts(4)
    fills = each(page, "#excerpts figure:first-child .token span", "getComputedStyle(e).backgroundImage")
    pairs = {pair for pair in zip(first_experts(4), fills, strict=True) if "," not in pair[0]}
    assert len(pairs) == len({fill for _, fill in pairs}) == 8

    figures, _ = planted_figures(8, SPARSE, NAMES)
    for kind in ("first_choice", "any_choice"):
        page.click(f"label:has([value={kind}])")
        heights = np.array(each(page, ".bars i", "e.getBoundingClientRect().height"))
        shares = np.array([list(layer["shares"][kind].values()) for layer in figures["layers"]])
        assert heights / heights.max() == pytest.approx(shares.transpose(0, 2, 1).ravel() / shares.max(), abs=0.01)
    page.locator(".column:visible").first.hover()
    assert each(page, "#tip bdi", "e.textContent") == NAMES

    page.click("label:has([name=expert][value='3'])")
    assert set(",".join(painted(page)).split(",")) == {"", "3"}
    assert each(page, ".characteristic tr", "e.dataset.expert") == ["3"]
    assert page.locator("img, link, [src], [href]").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("num_experts", "layers"), [(8, SPARSE), (32, list(range(1, 21)))], ids=["buttons", "menus"])
def test_after_back_the_colours_agree_with_the_controls(show, num_experts, layers):
    page = show(planted_page(num_experts, layers))
    page.focus("[name=kind]:checked")
    press(page, "ArrowRight")
    page.focus("select[name=layer], [name=layer]:checked")
    press(page, "ArrowDown")
    page.click("#numbers")
    page.goto("about:blank")
    page.go_back()

    layer = layers[(len(layers) - 1) // 2 + 1]
    assert page.input_value("select[name=layer], [name=layer]:checked") == str(layer)
    assert painted(page) == first_experts(layer, num_experts)
    assert each(page, "caption, #excerpts small", "e.textContent") == [f"in layer {layer}"] * 2 + [f"Layer {layer}"]
    assert each(page, "[data-kind]", "e.dataset.kind") == ["any_choice"]
    assert page.locator(".numbered").count() == page.is_checked("#numbers") == (num_experts == 8)


@pytest.mark.slow
def test_an_open_tooltip_follows_the_controls(show):
    page = show(planted_page())
    page.focus("[name=layer]:checked")
    page.locator(".token").first.hover()
    assert tooltip(page) == tooltip_of("a", 4)
    press(page, "ArrowRight")
    assert tooltip(page) == tooltip_of("a", 5)

    page.focus("[name=kind]:checked")
    page.locator(".column").first.hover()
    assert tooltip(page).startswith("Layer 1, expert 0")
    press(page, "ArrowRight")  # That chart is hidden now.
    assert tooltip(page) is None


@pytest.mark.slow
@pytest.mark.parametrize("num_experts", [8, 128], ids=["bars", "heat map"])
def test_shares_and_weights_are_reached_without_a_mouse(show, num_experts):
    page = show(planted_page(num_experts))
    tab_to(page, "[data-kind]")
    busiest = int(np.bincount((TOKENS + 4) % num_experts).argmax())
    press(page, *["ArrowRight"] * busiest, "ArrowDown")
    first, second = (np.mean((TOKENS[start:] + 4) % num_experts == busiest) for start in (0, 5))
    assert tooltip(page) == f"Layer 4, expert {busiest} $x$ {first:.2%} _hidden {second:.2%}"
    assert_on_screen(page, "#tip")

    tab_to(page, ".excerpt", most=4)  # However many layers and experts there are.
    assert tooltip(page) == tooltip_of("a", 4, num_experts)
    for key, character, layer in [("ArrowRight", "b", 4), ("ArrowDown", "d", 4), ("]", "d", 5), ("End", ";", 5)]:
        press(page, key)
        assert tooltip(page) == tooltip_of(character, layer, num_experts)
        assert_on_screen(page, "#tip")
    assert page.input_value("[name=layer]:checked") == "5"
    press(page, "Escape")
    assert tooltip(page) is None


@pytest.mark.slow
@pytest.mark.parametrize("num_experts", [64, 128])
def test_numbers_over_tokens_do_not_touch(show, num_experts):
    page = show(planted_page(num_experts))
    boxes = each(
        page,
        "#excerpts figure:first-child .token span:first-child",
        """((box, style) => ({
            left: box.left + parseFloat(style.left), right: box.left + parseFloat(style.left) + parseFloat(style.width),
            top: box.top + parseFloat(style.top), bottom: box.top, text: style.content, size: parseFloat(style.fontSize)
        }))(e.getBoundingClientRect(), getComputedStyle(e, "::before"))""",
    )
    assert [box["text"].strip('"') for box in boxes] == first_experts(4, num_experts)
    assert min(box["size"] for box in boxes) >= 10
    assert_apart(boxes, gap=4)


@pytest.mark.slow
@pytest.mark.parametrize("num_experts", [64, 128, 512])
def test_the_heat_map_tells_shares_apart_up_to_a_total_collapse(show, num_experts):
    shares = [0, 0.2 / num_experts, 1 / num_experts, 2.2 / num_experts, 0.07, 0.26, 1]

    def plant(figures):
        figures["layers"][0]["shares"]["first_choice"]["a"][: len(shares)] = shares

    page = show(planted_page(num_experts, [0], ["a"], edit=plant))
    fills = each(page, ".heat i", "getComputedStyle(e).backgroundColor")[: len(shares)]
    colours = [np.array(re.findall(r"\d+", fill), int) for fill in fills]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 50
    key = each(page, "#shares .legend i", "getComputedStyle(e).backgroundColor")
    assert {fills[0], fills[2]} < set(key)


@pytest.mark.slow
@pytest.mark.parametrize(("num_experts", "num_layers"), [(32, 12), (128, 48)])
def test_a_large_model_is_readable_in_any_window(show, num_experts, num_layers):
    page = show(planted_page(num_experts, list(range(num_layers)), top_k=8))
    tab_to(page, "[data-kind]")
    for key, layer, expert in [("ArrowDown", 1, 0), ("End", num_layers - 1, num_experts - 1)]:
        press(page, key)
        assert tooltip(page).startswith(f"Layer {layer}, expert {expert} ")
        assert_on_screen(page, ".cursor")
    for width in (1366, 700, 400):
        page.set_viewport_size(LAPTOP | {"width": width})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert_apart(text_boxes(page, "[data-kind] figure:first-child .column span"), gap=4)
        assert_apart(text_boxes(page, "#repeats figure:first-child text[y='209']"), gap=4)
        for section, last in (("#shares", "figure"), ("#text", "tr")):
            page.locator(f"{section} {last}:visible").last.scroll_into_view_if_needed()
            assert_on_screen(page, f"{section} .toolbar")
            assert page.locator(f"{section} .toolbar").bounding_box()["height"] < LAPTOP["height"] / 5
