"""The page at /, in Chromium."""

import os
import shutil

import pytest

from tests.helpers import TASK_NAMES, wait_for
from tests.server.running import serving

pytestmark = pytest.mark.slow

MARKUP = '😀 <img src=x onerror="document.title=1"> Ada & <b>London</b> [MASK]'


class Page:
    def __init__(self, driver):
        self.driver = driver

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return [each.get_property("textContent") for each in self.all(selector)]

    def open(self, url):
        self.driver.get(url)
        wait_for(lambda: self.all("option") or self.texts("#error") != [""])

    def ask(self, model, first, second=""):
        next(each for each in self.all("option") if each.text == model).click()
        for name, text in ("first", first), ("second", second):  # The driver cannot type an emoji.
            self.driver.execute_script("document.getElementById(arguments[0]).value = arguments[1]", name, text)
        self.all("#ask")[0].click()
        wait_for(lambda: self.all("#result *") or self.texts("#error") != [""])


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    quiet = (f"disable-{what}" for what in ("gpu", "quic", "background-networking", "component-update", "sync"))
    profile = f"user-data-dir={tmp_path_factory.mktemp('browser')}"
    for flag in ["headless", "no-first-run", *quiet, profile, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield Page(opened)


@pytest.mark.parametrize("task", TASK_NAMES)
def test_each_task_is_shown_and_text_stays_text(page, server, loaded, task):
    page.open(server.url)
    model, passages = loaded[task], [MARKUP, "a cold day"]
    ranks, is_pair = task in ("embedding", "regression", "reranking"), model.processor.texts_per_request == 2
    page.ask(task, MARKUP, "\n".join(passages) if ranks else MARKUP * is_pair)
    (answer,) = model.predict([[MARKUP] * (1 + is_pair)], top=10)
    if ranks:
        expected = [(passages[each["index"]], f"{each['score']:.3f}") for each in model.rank(MARKUP, passages)]
    elif task in ("tagging", "squad"):
        spans = [each["text"] for each in answer["entities"]] if task == "tagging" else [answer["answer"]]
        assert page.texts("mark") == spans != [] and page.texts(".text") == [MARKUP]
        expected = [
            (f"{each['text']} ({each['label']})", f"{each['probability']:.1%}") for each in answer.get("entities", ())
        ]
    else:
        shares = answer["masks"][0] if "masks" in answer else answer.get("probabilities", answer["labels"])
        expected = [(label, f"{share:.1%}") for label, share in shares.items()]
    assert list(zip(page.texts("td:first-child"), page.texts("td.number"), strict=True)) == expected
    assert page.driver.title == "briskbert" and not page.all("img, b") and page.driver.get_log("browser") == []
    fetched = page.driver.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert len(fetched) == 2 and all(each.startswith(server.url) for each in fetched)


def test_the_page_asks_for_the_key_and_shows_a_refusal(page, models):
    with serving("--init-from pretraining --api-key k3y", cwd=models) as server:
        page.open(server.url)
        assert page.texts("#error") == ["This server needs its key."]
        page.all("#key")[0].send_keys("k3y\n")
        wait_for(lambda: page.all("option"))
        page.ask("pretraining", "no mask")
        assert "no [MASK]" in page.texts("#error")[0]
        page.driver.get_log("browser")  # which has the two refusals


def test_the_page_takes_candidate_labels(page, server, loaded):
    page.open(server.url)
    next(each for each in page.all("option") if each.text == "embedding").click()
    page.all("#labels")[0].send_keys("soup, <b>day</b>")
    page.ask("embedding", "a cold day")
    assert page.texts("td:first-child") == list(
        loaded["embedding"].classify("a cold day", ["soup", "<b>day</b>"])[0]["labels"]
    )
