"""The commands, options, settings keys and Python names that the manual of release 0.2.0 documents still exist.

The expected names are strings, so that a refactoring tool cannot rename them together with the code. To remove a
name, move it to `REMOVED_ATTRIBUTES` or delete it here, and describe the upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
import tomllib
import typer
from packaging.version import Version
from typer.testing import CliRunner

from vidsyn.settings import load_preset

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
PACKAGE_DIRECTORIES = {"drivegaze": "drivegaze", "vidsyn": "vidsyn", "vidsyn-eval": "evaluation"}

_GENERATION = "--out --prompt --prompts --protocol --list --limit --seed --preset --steps --guidance --lossless "
_GENERATION += "--batch-size --device --set"
_EDITING = f"{_GENERATION} --source-prompt --split --editor --box --mask --gaze --strength --preview"
_SCORING = "--prompts --frames --size --device --batch-size --cache --no-cache --json"
_DISTANCE = "--real --real-split --compress-real --no-compress-real --features --feature-weights"
_ALL_METRICS = f"{_SCORING} {_DISTANCE} --gaze --clip-model --detector --detector-size --region"
COMMAND_OPTIONS = {
    "drivegaze plan": "--out --clips --annotations --minutes --seed --size --playlist-fps --fps --gap --subjects "
    "--hours --setup --first-day --no-videos --skip-unreadable --replace --workers",
    "drivegaze record": "--subject --out --playlist --tracker --rate --display --max-error --ignore-rest --unattended",
    "drivegaze inspect": "--json --column --onsets --onset-message --screen",
    "drivegaze build-maps": "--out --clips --playlists --annotations --column --onsets --onset-message --fps --sigma "
    "--radius --screen --labels --latency --fixations-only --all-samples --window --max-loss --max-subject-loss "
    "--max-precision --max-accuracy --exclude --include --no-maps --keep-mistimed --add-removed --keep-names --key "
    "--workers",
    "drivegaze remove": "--workers",
    "drivegaze demo": "--clips --subjects --seed --size --workers",
    "drivegaze import": "--out --gaze-root --annotations --exclude --first-map --release --fps --sigma --window "
    "--val-clips --decode-all --workers",
    "drivegaze report": "--out --seed --workers",
    "drivegaze overlay": "--out --subject --size --no-video --workers",
    "drivegaze validate": "--json --all-maps --no-videos --seed --workers",
    "drivegaze export": "--out --size --masks --split --subject --sigma --radius --window --fixations-only "
    "--all-samples --workers",
    "drivegaze pack": "--out --size --quality --workers",
    "vidsyn train": "--out --preset --stage --steps --cache --from --dry-run --set",
    "vidsyn edit": f"{_EDITING} --swap --start-frame",
    "vidsyn n2a": _EDITING,
    "vidsyn t2v": _GENERATION,
    "vidsyn export": "--out --set",
    "vidsyn-eval fvd": f"{_SCORING} {_DISTANCE}",
    "vidsyn-eval clip": f"{_SCORING} --clip-model",
    "vidsyn-eval tempc": f"{_SCORING} --clip-model",
    "vidsyn-eval direction": f"{_SCORING} --clip-model",
    "vidsyn-eval afd": f"{_SCORING} --gaze --detector --detector-size",
    "vidsyn-eval background": f"{_SCORING} --region --detector --detector-size",
    "vidsyn-eval all": f"{_ALL_METRICS} --report --save",
    "vidsyn-eval compare": f"{_ALL_METRICS} --name --latex",
    "vidsyn-eval saliency": "--gaze --split --first-number --start --step --log-density --size --jitter --held-out "
    "--workers --json",
    "vidsyn-eval anticipation": "--dataset --split --window --json",
    "vidsyn-eval differences": "--out --boxes --json",
}

PRESETS = ["paper", "grounded", "modelscope", "tune-a-video", "latte", "cogvideox", "wan", "small"]
SETTINGS_KEYS = {
    "model": "backbone pretrained vae lora_rank denoiser scheduler",
    "clip": "model pretrained",
    "video": "frames height width",
    "train": "split stages steps batch_size accumulation learning_rate max_gradient_norm decay_share prompt_dropout "
    "rpfd rpfd_weight ara_weight precision activation_checkpointing compile cache_clip_tokens seed checkpoint_every "
    "loader_workers watch_every watch_clips",
    "causal": "enabled gaze cts gate gate_temperature grid gaze_prior gaze_emphasis gaze_spread learning_rate "
    "causal_share width",
    "sampling": "solver steps guidance guided_share fast_decoder strength editor region region_editor region_draws "
    "region_threshold region_margin region_gaze_margin region_feather",
}

_MAP_KEYWORDS = "size sigma_px radius_px subjects fixations_only window_ms"
_SAMPLING_KEYWORDS = "seed preset steps guidance overrides"
_TASK_KEYWORDS = f"{_SAMPLING_KEYWORDS} out prompt prompts protocol limit batch_size device lossless"
_EDIT_KEYWORDS = f"{_TASK_KEYWORDS} source_prompt split box mask gaze strength editor preview"
CALLABLES = {
    "drivegaze.open": (1, "roots"),
    "drivegaze.build_maps": (
        2,
        "logs out clips playlists annotations columns onsets onset_message fps sigma_px radius_px screen labels "
        "latency_ms fixations_only window_ms max_loss max_subject_loss max_precision_px max_accuracy_deg exclude "
        "include maps keep_mistimed add_removed keep_names key workers",
    ),
    "drivegaze.remove_recordings": (2, "dataset"),
    "drivegaze.Dataset.select": (2, ""),
    "drivegaze.Clip.maps": (2, _MAP_KEYWORDS),
    "drivegaze.Clip.float_maps": (2, _MAP_KEYWORDS),
    "drivegaze.Clip.frames": (2, "size fast"),
    "drivegaze.Clip.fixations": (2, "size"),
    "drivegaze.Clip.points": (1, ""),
    "drivegaze.Clip.samples": (1, "left_out"),
    "drivegaze.Clip.scanpaths": (1, ""),
    "drivegaze.export.export_maps": (2, f"{_MAP_KEYWORDS} dataset out masks split"),
    "drivegaze.importers.import_dataset": (
        3,
        "gaze_root annotations exclude first_map release fps sigma_px window_ms val_clips decode_all workers",
    ),
    "drivegaze.inspection.inspect_log": (1, ""),
    "drivegaze.logs.LogOptions": (0, "columns onsets onset_message screen"),
    "drivegaze.logs.read_log": (2, ""),
    "drivegaze.packs.Pack": (1, "path allow_stale"),
    "drivegaze.packs.write_pack": (3, "dataset out size quality"),
    "drivegaze.report.write_overlay": (3, "roots"),
    "drivegaze.report.write_report": (2, "roots"),
    "drivegaze.study.planning.plan_study": (
        1,
        "out clips annotations minutes seed size playlist_fps fps gap_s subjects hours setup_minutes first_day videos "
        "skip_unreadable replace workers",
    ),
    "drivegaze.study.recording.record": (
        3,
        "source subject out playlist tracker rate_hz display max_error_deg ignore_rest unattended",
    ),
    "drivegaze.synthetic.shortcut_scores": (1, ""),
    "drivegaze.synthetic.write_study": (1, "clips subjects seed size workers"),
    "drivegaze.torch.GazeClips": (
        1,
        "num_frames size stride hop fps windows per_clip after_collision skip_empty split accident_type weather light "
        "scene clip_ids subjects sigma_px scale flip crop centre_crop seed video gaze fixations uint8 strict",
    ),
    "drivegaze.torch.GazeClips.set_epoch": (2, ""),
    "drivegaze.validation.validate": (1, "roots"),
    "drivegaze.video.read_frames": (2, ""),
    "vidsyn.train": (2, "dataset out preset stage steps overrides"),
    "vidsyn.estimate": (2, "dataset out preset stage steps overrides"),
    "vidsyn.export": (2, "run out"),
    "vidsyn.edit": (3, f"{_EDIT_KEYWORDS} swap start_frame"),
    "vidsyn.n2a": (3, _EDIT_KEYWORDS),
    "vidsyn.t2v": (2, _TASK_KEYWORDS),
    "vidsyn.protocol_table": (2, "source prompts split seed"),
    "vidsyn.load": (1, "preset"),
    "vidsyn.VideoModel.t2v": (2, _SAMPLING_KEYWORDS),
    "vidsyn.VideoModel.edit": (2, f"{_SAMPLING_KEYWORDS} strength editor source_prompt swap box mask gaze"),
    "vidsyn.VideoModel.causal_tokens": (3, "frames prompt"),
    "vidsyn.Result.save": (2, ""),
    "vidsyn.Result.save_preview": (2, ""),
    "vidsyn_eval.Settings": (
        0,
        "frames device batch_size features feature_weights real_split clip_model detector detector_size size region "
        "compress_real cache",
    ),
    "vidsyn_eval.SaliencySettings": (0, "split size first_number start step log_density jitter held_out workers"),
    "vidsyn_eval.Score": (5, "value low high n protocol"),
    "vidsyn_eval.anticipation_metrics": (1, "collision_frames fps groups"),
    "vidsyn_eval.compare": (1, "real gaze"),
    "vidsyn_eval.difference_maps": (2, ""),
    "vidsyn_eval.difference_metrics": (1, "groups"),
    "vidsyn_eval.downstream_table": (1, ""),
    "vidsyn_eval.evaluate": (2, "real gaze settings report"),
    "vidsyn_eval.labelled_windows": (2, ""),
    "vidsyn_eval.mass_on_region": (2, ""),
    "vidsyn_eval.saliency_metrics": (3, ""),
    "vidsyn_eval.saliency_table": (1, "breakdowns"),
    "vidsyn_eval.score_anticipation": (2, "split window"),
    "vidsyn_eval.score_differences": (2, "boxes"),
    "vidsyn_eval.score_saliency": (3, ""),
}
"""By import path, the count of positional arguments (including `self`) and the keywords that a caller may pass."""

ATTRIBUTES = {
    "dataset": "clips frames recordings",
    "clip": "clip_id has_points has_maps has_fixations has_viewers",
    "windows": "left_out",
    "recording": "samples presentations in_screen_fractions in_picture_fractions",
    "presentation": "stimulus start_us end_us picture",
    "inspection": "needs",
    "result_class": "frames masks",
    "comparison": "differences latex markdown",
    "scores": "videos",
    "video_scores": "values",
    "score": "value low high n protocol",
    "estimate": "value low high",
}
"""The attributes of each object in the fixture `api_objects`."""
REMOVED_ATTRIBUTES = [("windows", "too_short")]


def import_package(program, submodule=""):
    return import_module(program.replace("-", "_") + submodule)


def list_commands(program):
    return typer.main.get_command(import_package(program, ".cli").app).commands


def list_keywords(signature):
    """Return the keywords that `signature` declares, including those of `**options: Unpack[SomeTypedDict]`."""
    keywords = set()
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = get_args(parameter.annotation)
            keywords |= options.__required_keys__ | options.__optional_keys__
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            keywords.add(parameter.name)
    return keywords


@pytest.fixture(scope="module")
def api_objects():
    """An instance of each documented result type, obtained through the public API from stored fixtures."""
    resolve = pkgutil.resolve_name
    log_path, dataset_path = FIXTURES / "format1/P01_a.sitting.tsv", FIXTURES / "format1/dataset"
    dataset = resolve("drivegaze.open")(dataset_path)
    [recording] = resolve("drivegaze.logs.read_log")(log_path)
    comparison = resolve("vidsyn_eval.compare")([FIXTURES / "evaluation1/whole.json"] * 2, names=["a", "b"])
    estimates = resolve("vidsyn_eval.anticipation_metrics")(
        [[0.1, 0.7, 0.9], [0.2, 0.1, 0.3]], collision_frames=[2, None], fps=30, groups=["a", "a"]
    )
    return {
        "dataset": dataset,
        "clip": dataset["a"],
        "windows": resolve("drivegaze.torch.GazeClips")(dataset_path, num_frames=2, size=(16, 16)),
        "recording": recording,
        "presentation": recording.presentations[0],
        "inspection": resolve("drivegaze.inspection.inspect_log")(log_path)[0],
        "result_class": resolve("vidsyn.Result"),  # an instance would need a model
        "comparison": comparison,
        "scores": comparison.runs["a"],
        "video_scores": comparison.runs["a"].videos[0],
        "score": next(iter(comparison.differences["b"].values())),
        "estimate": estimates["tta"],
    }


@pytest.mark.parametrize("program", PACKAGE_DIRECTORIES)
def test_commands_keep_released_options(program):
    commands, missing = list_commands(program), {}
    for command_line, expected in COMMAND_OPTIONS.items():
        if command_line.startswith(f"{program} "):
            parameters = commands[command_line.split()[1]].params
            options = {option for parameter in parameters for option in (*parameter.opts, *parameter.secondary_opts)}
            missing[command_line] = set(expected.split()) - options
    assert missing and not any(missing.values()), missing


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_keep_released_settings_keys(preset):
    settings = load_preset(preset).model_dump(by_alias=True)
    expected = {f"{section}.{key}" for section, keys in SETTINGS_KEYS.items() for key in keys.split()}
    assert not expected - {f"{section}.{key}" for section in SETTINGS_KEYS for key in settings[section]}


@pytest.mark.parametrize("import_path", CALLABLES)
def test_callables_accept_released_arguments(import_path):
    positional_count, keywords = CALLABLES[import_path]
    signature = inspect.signature(pkgutil.resolve_name(import_path))
    signature.bind_partial(*[None] * positional_count)
    assert not set(keywords.split()) - list_keywords(signature)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_results_keep_released_attributes(api_objects, name):
    assert not [attribute for attribute in ATTRIBUTES[name].split() if not hasattr(api_objects[name], attribute)]


@pytest.mark.parametrize(("name", "attribute"), REMOVED_ATTRIBUTES)
def test_removed_attribute_has_upgrade_step(api_objects, name, attribute):
    assert hasattr(api_objects[name], attribute) or attribute in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_exceptions_keep_released_import_paths():
    input_error = pkgutil.resolve_name("drivegaze.InputError")
    assert issubclass(input_error, ValueError)
    assert issubclass(pkgutil.resolve_name("drivegaze.tables.NoHeaderError"), input_error)


def test_anticipation_example_keeps_released_functions():
    namespace = runpy.run_path(str(ROOT / "examples/anticipation.py"))
    assert list(inspect.signature(namespace["train"]).parameters)[:3] == ["clips", "labels", "seed"]
    assert list(inspect.signature(namespace["score"]).parameters)[:2] == ["model", "clips"]


@pytest.mark.parametrize("program", PACKAGE_DIRECTORIES)
def test_version_option_matches_package_and_project_files(program):
    version = import_package(program).__version__
    result = CliRunner().invoke(import_package(program, ".cli").app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"{program} {version}\n")
    paths = ROOT / "pyproject.toml", ROOT / "packages" / PACKAGE_DIRECTORIES[program] / "pyproject.toml"
    workspace, package = (tomllib.loads(path.read_text(encoding="utf-8"))["project"] for path in paths)
    assert workspace["version"] == Version(package["version"]).public == version  # without the suffix +source
    assert pkgutil.resolve_name(package["scripts"][program]) is import_package(program, ".__main__").main


def is_sentence(text):
    """Whether `text` is capitalized, has three words or more and ends in a period, before any `[default: ...]`."""
    return bool(re.fullmatch(r"(?s)[A-Z]\S*(\s+\S+){2,}\.(\s+\\?\[default: .*\])?", (text or "").strip()))


@pytest.mark.parametrize("program", PACKAGE_DIRECTORIES)
def test_help_has_complete_sentences_and_valid_examples(program):
    problems = []
    for name, command in list_commands(program).items():
        problems += [
            f"{name} {parameter.opts[0]}: {parameter.help!r} is not a sentence"
            for parameter in command.params
            if not is_sentence(parameter.help)
        ]
        blocks = re.findall(r"(?s)Examples?:.*?```\w*\n(.*)```", command.help)
        examples = re.findall(rf"(?m)^\s*{program} {name} (.*)", "".join(blocks).replace("\\\n", ""))
        if not examples:
            problems.append(f"{name} has no example")
        for arguments in examples:
            command.make_context(name, shlex.split(arguments, comments=True))
    assert not problems, "\n".join(problems)
