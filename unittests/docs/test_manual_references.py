"""The files, commands, flags and functions that the manual names exist.

`make docs` checks the links between its pages, but cannot see those from outside docs/.
"""

import ast
import functools
import inspect
import re
import shlex
from pathlib import Path

import paddle
import pytest
from support import ROOT
from support.manual import DOCS, FENCE, PAGES, blocks, name_of
from support.modes import needs_paddle3

import paddle_ext
from paddle_ext_codegen.cli import main

PACKAGE = ROOT / "python" / "paddle_ext"
FOLDERS = "benchmarks cmake codegen examples infermeta kernels ops python runtime tools unittests"
SUFFIXES = {".py", ".pyi", ".cc", ".h", ".cu", ".cuh", ".j2", ".yaml", ".cmake", ".txt", ".toml"}
LAUNCHER = Path(paddle.__file__).parent / "distributed" / "launch" / "context" / "args_envs.py"

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def read(path):
    return path.read_text("utf-8", errors="replace")


@functools.cache
def sources():
    files = [*ROOT.iterdir(), *(f for name in FOLDERS.split() for f in (ROOT / name).rglob("*"))]
    return {f: read(f) for f in files if f.suffix in SUFFIXES or f.name == "Makefile"}


def prose(page):
    return FENCE.sub(lambda fence: f"`{fence['path']}`" if fence["path"] else "", read(page))


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link):
    path, _, anchor = link.partition("#")
    return (ROOT / path).exists() and (not anchor or anchor in anchors(ROOT / path))


def test_links_into_the_manual_resolve():
    texts = sources() | {file: read(file) for file in ROOT.glob("*.md")}
    pattern = r"\bdocs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?"
    cited = [(file, link) for file, text in texts.items() for link in re.findall(pattern, text)]
    assert cited
    assert [(file, link) for file, link in cited if not resolves(link)] == []


def test_index_and_navigation_list_every_page():
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")}
    for listing in (DOCS / "index.md", ROOT / "mkdocs.yml"):
        assert {"index.md", *re.findall(r"[\w/-]+\.md", read(listing))} == pages, listing


@each_page
def test_named_files_exist(page):
    """A path starts at the root, at the Python package or at the tests."""
    bases = [ROOT, PACKAGE, ROOT / "unittests"]
    paths = [span for span in spans(page) if re.fullmatch(r"\w+/[\w/.]*|test_\w+\.py", span)]
    ours = [p for p in paths if p.endswith(".py") or p.split("/")[0] in FOLDERS.split()]
    ours = [path for path in ours if not path.startswith("my_ops/")]
    assert [path for path in ours if not any((base / path).exists() for base in bases)] == []


@needs_paddle3("the passes and Paddle 3's flags are among them")
@each_page
def test_named_functions_and_variables_exist(page):
    text = " ".join(spans(page))
    for name in re.findall(r'(?<![\w/."])(?:paddle_ext|collectives|passes|sharding)\.[\w.]+', text):
        functools.reduce(getattr, name.removeprefix("paddle_ext.").split("."), paddle_ext)
    for name in re.findall(r"\boptimizer\.([a-z_]+)", text):
        assert hasattr(paddle_ext.DistributedFusedLamb, name)
    paddle.get_flags(re.findall(r"\bFLAGS_\w+", text))
    for name in re.findall(r"\bPADDLE_EXT_\w+", text):
        assert any(name in source for source in sources().values()), name


def commands(page):
    """The words of each shell line and code span, after any environment variables."""
    scripts = [block.text for block in blocks(page) if block.language in ("sh", "bash")]
    lines = [*"".join(scripts).replace("\\\n", " ").splitlines(), *spans(page)]
    lines = [re.sub(r"^(\w+=\S+ )+", "", line) for line in lines]
    tools = ("make ", "paddle-ext ", "pip ", "pytest ", "python ")
    return [shlex.split(line, comments=True) for line in lines if line.startswith(tools)]


def flags(words):
    return [flag for word in words for flag in re.findall(r"^\[?(--?[a-z][\w-]*)", word)]


def assert_script_takes(script, words):
    if script != "train.py":  # the reader's own
        source = read(ROOT / script)
        assert [flag for flag in flags(words) if f'"{flag}"' not in source] == [], script


@each_page
def test_commands_and_their_flags_exist(page, capsys):
    for words in commands(page):
        match words:
            case ["make", target, *settings]:
                assert f"\n{target}:" in read(ROOT / "Makefile")
                for setting in settings:
                    assert f"$({setting.partition('=')[0]})" in read(ROOT / "Makefile")
            case ["paddle-ext", command, *rest]:
                with pytest.raises(SystemExit, match=r"^0$"):
                    main([command, "--help"])
                assert set(flags(rest)) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))
            case ["pip", "install", *rest]:
                for extras in re.findall(r"\.\[(.*?)\]", " ".join(rest)):
                    for extra in extras.split(","):
                        assert f"\n{extra} = [" in read(ROOT / "pyproject.toml")
            case ["pytest", *rest]:
                assert all((ROOT / word).exists() for word in rest if word.endswith(".py"))
            case ["python", "-m", "paddle.distributed.launch", *rest]:
                at = next(index for index, word in enumerate(rest) if word.endswith(".py"))
                assert_script_takes(LAUNCHER, rest[:at])
                assert_script_takes(rest[at], rest[at:])
            case ["python", script, *rest]:
                assert_script_takes(script, rest)
            case _:
                pytest.fail(f"no check knows the command {shlex.join(words)}")


@each_page
def test_flags_that_are_named_alone_exist(page):
    alone = [span.removeprefix('ARGS="') for span in spans(page)]
    named = flags(word for span in alone if span.startswith("--") for word in span.split())
    scripts = [text for file, text in sources().items() if "unittests" not in file.parts]
    everything = "".join([*scripts, read(LAUNCHER)])
    assert [flag for flag in named if f'"{flag}"' not in everything] == []


@needs_paddle3("the passes are among them")
def test_arguments_have_the_names_order_and_defaults_that_are_shown():
    modules = (paddle_ext, paddle_ext.collectives, paddle_ext.passes, paddle_ext.sharding)
    functions = {name: getattr(module, name) for module in modules for name in module.__all__}
    checked = set()
    for span in {span for page in PAGES for span in spans(page)}:
        call = re.fullmatch(r"(?:paddle_ext\.|passes\.)?(\w+)\((\w+, [\w, =.()-]*)\)", span)
        if not call or call[1] not in functions:
            continue
        real = inspect.signature(functions[call[1]]).parameters
        shown = [argument.partition("=") for argument in call[2].split(", ")]
        assert [name for name, _, _ in shown] == list(real)[: len(shown)], span
        for name, _, default in shown:
            assert default in ("", "...") or ast.literal_eval(default) == real[name].default, span
        checked.add(call[1])
    assert {"all_to_all", "fuse_norms", "layer_norm", "partition"} <= checked
