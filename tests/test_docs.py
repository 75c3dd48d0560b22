"""The manual shows the code that runs, and its links lead somewhere."""

import inspect
import re
import runpy
import shlex
import textwrap

import pytest
import torch
from jobs import ANYRANK, ROOT, command, spawn

import anyrank
from anyrank.trainers.steps.backprop import BackpropStep

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
LOOP_PAGE = (ROOT / "docs/concepts/the-loop.md").read_text()
STEP = textwrap.dedent(inspect.getsource(BackpropStep.train_step))


def test_the_loop_page_shows_the_whole_step():
    assert f"```python\n{STEP}```" in LOOP_PAGE


def test_each_excerpt_on_the_loop_page_is_in_the_file_that_is_linked_before_it():
    excerpts = list(re.finditer(r"```python\n(.*?)```", LOOP_PAGE, re.DOTALL))
    assert len(excerpts) == 6
    for excerpt in excerpts:
        file = re.findall(r"\]\(\.\./\.\./(\S+\.py)\)", LOOP_PAGE[: excerpt.start()])[-1]
        assert without_indentation(excerpt[1]) in without_indentation((ROOT / file).read_text())


def without_indentation(code):
    return re.sub(r"(?m)^ +", "", code)


def test_the_loop_page_explains_the_lines_of_the_step_in_their_order():
    positions = [STEP.index(code) for code in re.findall(r"(?m)^### `(.*)`$", LOOP_PAGE)]
    assert len(positions) == 14
    assert positions == sorted(positions)


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\((\S+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {ROOT / "docs" / path for path in listed} == set((ROOT / "docs").glob("*/*.md"))


def save_code_of(file_name, folder):
    """Write the Python code that the manual says to save under this name. Return that file and the code's commands.

    A program begins with the sentence that names its file, and ends at the next such sentence or with its page.
    """
    parts = [part for page in PAGES for part in re.split(r"save\stheir\sPython\scode\sas\s", page.read_text())]
    (text,) = [part for part in parts if part.startswith(f"`{file_name}`")]
    file = folder / file_name
    file.write_text("\n\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    for library in re.findall(r"(?m)^(?:import|from) (\w+)", file.read_text()):
        pytest.importorskip(library)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    return file, [shlex.split(line) for line in commands.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "file_name", ["losses.py", "gans.py", "loading.py", "callbacks.py", "scoring.py", "porting.py"]
)
def test_the_commands_of_a_page_run_on_its_code_without_a_warning(file_name, tmp_path):
    _, commands = save_code_of(file_name, tmp_path)
    assert commands
    for program, *words in commands:
        assert program == "anyrank"
        job = command(*ANYRANK, *words, cwd=tmp_path).wait(seconds=400)  # `verify` imports the page's libraries often.
        assert "anyrank: warning" not in job.output


@pytest.mark.slow
def test_the_manual_shows_three_commands_that_print_one_hash(tmp_path):
    page = (ROOT / "docs/concepts/reproducibility.md").read_text()
    lines = re.findall(r"(?m)^anyrank (train .*--shards.*)", page)
    outputs = [command(*ANYRANK, *line.split(), cwd=tmp_path).wait().output for line in lines]
    assert [re.search(r"ranks +(\d)", output)[1] for output in outputs] == ["1", "2", "3"]
    assert len({re.search(r"sha256 +([0-9a-f]{64})", output)[1] for output in outputs}) == 1


def call_in_file(file, name):
    runpy.run_path(str(file))[name]()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_with_a_loop", "train_with_lightning", "train_with_the_trainer"])
def test_the_programs_that_the_porting_page_starts_from_run(name, tmp_path):
    file, _ = save_code_of("porting.py", tmp_path)
    spawn(call_in_file, file, name, cwd=tmp_path).wait()


def classifier_of_texts():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=7, **sizes)).eval()
    tokens = torch.tensor([[2, 5, 3], [2, 6, 3]])

    def loss(model, batch):
        assert model.bert.embeddings.dropout.training == model.training
        return model(batch[0], labels=batch[1]).loss

    # The labels of validation are the wrong way round, so the best weights are early ones.
    return anyrank.Recipe(
        model=model, train=(tokens, torch.tensor([0, 1])), val=(tokens, torch.tensor([1, 0])), loss=loss
    )


def test_the_porting_page_saves_the_best_weights_with_their_tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    page = (ROOT / "docs/start/porting.md").read_text()
    names = {"anyrank": anyrank}
    exec(re.search(r"def save_for_transformers.*?(?=```)", page, re.DOTALL)[0], names)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nbad\ngood\n")
    run = anyrank.train(classifier_of_texts, out=tmp_path / "run", epochs=20, lr=0.02, log_with=["none"])
    assert not any("cannot be saved" in warning for warning in run.summary["warnings"])

    names["save_for_transformers"](run.folder, transformers.BertTokenizer.from_pretrained(tmp_path), tmp_path / "saved")
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "saved"))
    assert pipeline.tokenizer("good")["input_ids"] == [2, 6, 3]
    saved = pipeline.model.classifier.weight
    assert torch.equal(saved, run.best_weights["classifier.weight"])
    assert not torch.equal(saved, run.weights["classifier.weight"])
