"""The site's search, as a reader meets it: through search.html."""

import tomllib
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support import ROOT, built_pages

from fsdp2_cookbook.migrate.findings import entry_for

GROUPS = tomllib.loads((ROOT / "tests/search_queries.toml").read_text())
ANSWERS = {query: pages for group in GROUPS.values() for query, pages in group.items()}
# What search.html does, but with the index built once for all the queries.
TOP_THREES = """queries => {
  const search = searchIn(PAGES);
  return queries.map(query =>
    search(cleanQuery(query)).results.slice(0, 3).map(({ page }) => page.address));
}"""
FRAME = """\
[rank{rank}]:   File "/home/me/.venv/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1775, in _wrapped_call_impl
[rank{rank}]:     return self._call_impl(*args, **kwargs)
[rank{rank}]:            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
"""  # noqa: E501
ERROR = "RuntimeError: No backend type associated with device type cpu"
LOG = "".join(
    f"[rank{rank}]: Traceback (most recent call last):\n"
    f"{FRAME.format(rank=rank) * 40}[rank{rank}]: {ERROR}\n"
    for rank in range(8)
) + (
    "E1225 10:14:03.120000 4242 torch/distributed/elastic/multiprocessing/api.py:882] "
    "failed (exitcode: 1) local_rank: 0 (pid: 4243) of binary: /usr/bin/python\n"
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    f"{'=' * 60}\ntrain.py FAILED\n"
)


def results_on(page):
    expect(page.locator(".search-summary")).not_to_be_empty()
    links = page.locator("ul.search a")
    return links.evaluate_all("all => all.map(a => a.getAttribute('href'))")


def search(page, query):
    page.goto(f"search.html?{urlencode({'q': query})}")
    return results_on(page)


def is_one_of(address, names):
    path = f"/{address.partition('#')[0]}"
    return path.endswith(tuple(f"/{name}.html" for name in names))


def test_nine_in_ten_queries_have_their_answer_in_the_top_three(page):
    pages = built_pages()
    for name in {name for names in ANSWERS.values() for name in names}:
        assert any(is_one_of(one, [name]) for one in pages), f"no page is called {name}"
    first = next(iter(ANSWERS))
    listed = [address.partition("#")[0] for address in search(page, first)]
    tops = dict(zip(ANSWERS, page.evaluate(TOP_THREES, list(ANSWERS)), strict=True))
    assert tops[first] == listed[:3]
    missed = {
        query: top
        for query, top in tops.items()
        if not any(is_one_of(address, ANSWERS[query]) for address in top)
    }
    print(f"{len(tops) - len(missed)} of {len(tops)}; missed: {missed}")
    assert len(tops) >= 40 and len(missed) <= len(tops) / 10


@pytest.mark.parametrize(
    "name", ["no_sync", "summon_full_params", "sync_module_states"]
)
def test_search_lands_on_an_old_names_entry(name, page):
    assert search(page, name)[0] == entry_for(name)
    page.locator("ul.search a").first.click()
    assert page.locator("section:target > h3").inner_text().startswith(name)


@pytest.mark.parametrize("query", ["acumulation", "accumu", "ACCUMULATING"])
def test_a_word_need_not_be_typed_exactly(query, page):
    assert is_one_of(search(page, query)[0], ["gradient_accumulation"])


def test_the_search_box_takes_a_whole_log(page):
    expected = search(page, ERROR)
    page.goto("recipes/basics/first_steps.html")
    page.locator("button.search-button__button:visible").click()
    page.keyboard.insert_text(LOG)
    page.keyboard.press("Enter")
    page.wait_for_url("**/search.html?q=*")
    assert len(LOG) > 2**16 and len(page.url) < 2000
    assert expected and results_on(page) == expected
    assert search(page, LOG[-3000:]) == expected


def test_odd_queries_are_harmless(page):
    for query in (
        "",
        "  ",
        "qqqzzz",
        r"(.*[\ +?$^|{",
        "the of",
        "分片 🙂",
        "a" * 20_000,
    ):
        assert search(page, query) == [], query
    for query in (
        "</ul><img id=planted src=missing.png> <script>throw 1</script> shard",
        "__proto__ constructor toString shard",
        "%E0%A4%A 100% shard(",
    ):
        assert search(page, query), query
        assert not page.locator("#planted").count()
        expect(page.locator(".bd-search-container input")).to_have_value(query)
