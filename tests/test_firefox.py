"""A smoke test of each page in Firefox."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from testkit.images import CAT_PATH, write_color_dataset
from testkit.labelling import start_labelling_server
from testkit.servers import REPO_ROOT, wait_until

pytestmark = pytest.mark.slow

FIND_ELEMENT_SCRIPT = """
const [selector, text] = arguments;
return [...document.querySelectorAll(selector)]
    .find((element) => element.checkVisibility() && element.textContent.includes(text));
"""


@pytest.fixture(scope="module")
def firefox():
    browser_path = shutil.which("firefox") or shutil.which("firefox-esr")
    driver_path = shutil.which("geckodriver")
    if not (browser_path and driver_path):
        pytest.skip("Firefox or geckodriver is not on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = browser_path
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as firefox:
        yield firefox


@pytest.fixture
def wait_for_element(firefox):
    """A function that returns the first visible match of `selector` that contains `text`."""

    def wait_for_element(selector, text=""):
        return wait_until(lambda: firefox.execute_script(FIND_ELEMENT_SCRIPT, selector, text), 30)

    return wait_for_element


def test_service_page_classifies_and_clears_images(firefox, wait_for_element, server):
    firefox.get(server.url)
    wait_for_element("#model-name", "mixer-cifar10")
    firefox.find_element("id", "files").send_keys(f"{CAT_PATH}\n{REPO_ROOT / 'docs' / 'page.png'}")
    wait_for_element("#counts", "2 classified")
    ActionChains(firefox).double_click(wait_for_element(".tile", "chelsea")).perform()
    assert wait_for_element("dialog .label").text == "cat"
    assert wait_for_element("dialog .heatmap").get_property("width") == 8
    firefox.back()
    wait_until(lambda: not firefox.find_element("id", "viewer").is_displayed(), 30)
    wait_for_element("#clear").click()
    firefox.switch_to.alert.accept()
    wait_until(lambda: not firefox.find_elements("class name", "tile"), 30)


def test_labelling_page_saves_labels(firefox, wait_for_element, small_siglip, tmp_path):
    directory = write_color_dataset(tmp_path / "images", images_per_class=12)
    with start_labelling_server(
        directory, "--from", small_siglip, "--classes", "red,green,blue"
    ) as server:
        server.wait_for_embeddings()
        firefox.get(server.page_url)
        wait_for_element(".tile").click()
        wait_for_element("#class-buttons button", "green").click()
        wait_for_element("#labelled", "1 of 36")
        ActionChains(firefox).send_keys(Keys.ARROW_RIGHT, "o").perform()
        wait_for_element("[name=heatmap]").click()
        assert wait_for_element("dialog .heatmap").get_property("width") == 4
        assert wait_for_element(".nearest figcaption").text == "green"
        ActionChains(firefox).send_keys("3", Keys.ESCAPE).perform()
        wait_for_element("#labelled", "2 of 36")
        group_size = int(wait_for_element(".confirm").text.removeprefix("Confirm"))
        wait_for_element(".confirm").click()
        wait_for_element("#labelled", f"{2 + group_size} of 36")
    assert len((directory / "labels.csv").read_text().splitlines()) == 3 + group_size
