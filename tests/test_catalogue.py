"""The troubleshooting entries: each goes wrong as it says, and each fix works."""

import pytest

from fsdp2_cookbook.catalogue.entries import all_entries
from fsdp2_cookbook.catalogue.outcomes import (
    complaint_about,
    why_not_installed,
    why_out_of_date,
)
from fsdp2_cookbook.catalogue.runs import runs_of

each_entry = pytest.mark.parametrize("entry", all_entries(), ids=lambda e: e.name)


@pytest.mark.ranks
@each_entry
def test_the_wrong_version_goes_wrong_and_the_fix_works(entry, unless):
    unless(why_not_installed(entry))
    if complaint := complaint_about(entry, runs_of(entry)):
        pytest.fail(complaint, pytrace=False)
    if reason := why_out_of_date(entry):
        pytest.fail(f"{entry.name} still holds, but {reason}. Widen its range.")
