"""The manual's lists are complete, and its links lead somewhere."""

import re
import subprocess

from harness import run_command

# Those by which hvd's own processes speak to each other.
INTERNAL = {
    *["HVD_DEBUGGER", "HVD_MASTER_PORT", "HVD_MIN_SIZE", "HVD_NEWCOMER", "HVD_OUTCOME_FD"],
    *["HVD_PARENT_RANK", "HVD_RESET_LIMIT", "HVD_RESULT_FD", "HVD_SPARK_GPUS", "HVD_WORKER_ID"],
    *["HVD_AWAITS_STATE", "HVD_LOCAL_RANK", "HVD_RANKS_NEEDED", "HVD_SPARE", "HVD_SUPERVISOR"],
}
SOURCE = ["backends", "client", "daemon", "launcher", "plugins", "proto", "rendezvous", "window"]


def test_every_variable_and_flag_is_among_the_settings(checkout):
    page = (checkout / "docs/settings.md").read_text()
    search = ["grep", "-rhoEI", r'"HVD_[A-Z_]+"', *SOURCE]
    variables = set(re.findall(r"\w+", subprocess.check_output(search, cwd=checkout, text=True)))
    assert len(variables) > 40
    assert {name for name in variables - INTERNAL if f"`{name}`" not in page} == set()
    usage = run_command(["hvdrun", "--help"]).stdout
    spellings = [re.findall(r"-[\w-]+", it) for it in re.findall(r"^  (-.*)", usage, re.M)]
    missing = [names for names in spellings if not any(f"`{name}" in page for name in names)]
    assert missing == [["--exchange-fd"]]


def test_links_lead_to_pages_and_headings(checkout):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}

    broken = []
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
