"""The built site, in a real browser."""

import io
import zipfile

import nbformat
import pytest
from support import HTML

from fsdp2_cookbook.migrate.findings import entry_for
from fsdp2_cookbook.runner.machine import why_not_runnable
from fsdp2_cookbook.runner.recipes import all_recipes, find_recipe
from fsdp2_cookbook.runner.recording import gpu_recording, record
from fsdp2_cookbook.runner.standalone import standalone_files


def open_recipe(page, recipe):
    page.goto(f"recipes/{recipe.section}/{recipe.name}.html")


def download(page, label):
    link = page.locator(".downloads a", has_text=label)
    return page.request.get(link.evaluate("a => a.href")).body()


@pytest.mark.parametrize("recipe", all_recipes(), ids=lambda recipe: recipe.name)
def test_a_recipe_page_shows_its_run(recipe, page, unless):
    unless(why_not_runnable(recipe))
    run = gpu_recording(recipe) or record(recipe)
    open_recipe(page, recipe)
    shown = {text.strip() for text in page.locator(".recorded pre").all_text_contents()}
    printed = {text.strip() for cell in run.outputs for text in cell} - {""}
    assert {tuple(text.split()) for text in shown} == {
        tuple(t.split()) for t in printed
    }
    box = page.locator(".run-box").inner_text()
    assert f"fsdp2-cookbook run {recipe.name}" in box
    assert run.hardware in box and run.versions["torch"] in box
    figure = page.locator("img.recorded-figure").first
    assert figure.get_attribute("alt") and figure.evaluate("img => img.naturalWidth")

    content, files = download(page, "cript"), standalone_files(recipe)
    if recipe.has_kit_folder:
        archive = zipfile.ZipFile(io.BytesIO(content))
        assert {
            name: archive.read(name).decode() for name in archive.namelist()
        } == files
    else:
        assert [content.decode()] == list(files.values())
    nbformat.validate(nbformat.reads(download(page, "Notebook").decode(), 4))


def test_from_the_landing_page_to_ranks_labelled_where_they_differ(page):
    page.goto("index.html")
    page.get_by_role("link", name="See all the recipes").click()
    page.wait_for_url("**/recipes/index.html")
    cards = page.locator(".sphx-glr-thumbcontainer")
    assert cards.count() == len(all_recipes())
    assert cards.first.locator("img").evaluate("img => img.naturalWidth") > 1000
    cards.first.click()
    page.wait_for_url("**/first_steps.html")
    labels = page.locator(".recorded .caption-text").all_text_contents()
    assert {"Output", "Output of rank 1", "Output of every rank"} <= set(labels)
    for place in ("p", "pre"):
        link = page.locator(f"article {place} a", has_text="fully_shard").first
        assert link.get_attribute("href").endswith(
            "#torch.distributed.fsdp.fully_shard"
        )


def test_fsdp1_and_fsdp2_stand_side_by_side(page):
    page.set_viewport_size({"width": 1440, "height": 900})
    open_recipe(page, find_recipe("from_fsdp1"))
    columns = page.locator(".side-by-side").first.locator("pre").all()
    left, right = (column.bounding_box() for column in columns)
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]


def test_every_page_fits_a_phone_and_its_links_lead_somewhere(page, site):
    page.set_viewport_size({"width": 390, "height": 800})
    waiting, seen = {f"{site}index.html"}, set()
    while waiting:
        seen.add(url := waiting.pop())
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, url
        links = page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)")
        own = {link.partition("#")[0] for link in links if link.startswith(site)}
        assert all((HTML / link.removeprefix(site)).exists() for link in own), url
        waiting |= {link for link in own if link.endswith(".html")} - seen
    assert len(seen) > len(all_recipes())


@pytest.mark.parametrize(
    "name", ["no_sync", "summon_full_params", "sync_module_states"]
)
def test_search_lands_on_an_old_names_entry(name, page):
    page.goto(f"search.html?q={name}")
    first = page.locator("ul.search a").first
    assert first.get_attribute("href") == entry_for(name)
    first.click()
    assert page.locator("section:target > h3").inner_text().startswith(name)
