import json
from pathlib import Path

from deployer.exports import Export
from deployer.hub_names import cached_paths, with_hub_names
from deployer.manifests.files import read_manifest
from deployer.models.pinned import PinnedModel, SourceFile, Weights
from deployer.recipe import Models, Recipe
from search_space.candidate import Candidate
from search_space.engines import get_engine, read_command
from search_space.engines.base import Server


def pin(name, commit, file="config.json"):
    stock = Weights(files=(SourceFile(name=file),))
    return PinnedModel(label=name, is_local=False, location=name, revision=commit * 40, stock=stock)


def cached(pinned):
    return str(pinned.folder(Path("/home/a worker/cache")) / "source")


MODELS = Models(model=pin("acme/big", "a"), draft=pin("acme/small", "b"), checkpoints=(pin("acme/fp8", "c"),))


def named(engine, *words, command=None):
    return with_hub_names(get_engine(engine), Server(list(words), 8000), MODELS, command).command


def test_another_checkpoint_and_a_draft_are_named_with_their_commits():
    draft, fp8 = cached(MODELS.draft), f"/hf/hub/models--acme--fp8/snapshots/{'c' * 40}"
    words = named("vllm", "vllm", "serve", fp8, "--speculative-config", json.dumps({"model": draft}))
    assert words[2] == "acme/fp8" and words[-2:] == ["--revision", "c" * 40]
    assert json.loads(words[4]) == {"model": "acme/small", "revision": "b" * 40}
    theirs = read_command("vllm serve --model acme/big")
    assert named("vllm", "vllm", "serve", fp8, command=theirs)[2:4] == ["--model", "acme/fp8"]
    words = named("sglang", "sglang", "serve", "--model-path", fp8, "--speculative-draft-model-path", draft)
    assert words[3:] == [
        *("acme/fp8", "--speculative-draft-model-path", "acme/small"),
        *("--speculative-draft-model-revision", "b" * 40, "--revision", "c" * 40),
    ]


def test_a_gguf_comes_from_the_hub_unless_it_was_made_here():
    models = Models(model=pin("acme/gguf", "d", "Q8_0.gguf"))

    def exported(path):
        servers = [Server(["/cache/bin/llama-server", "--model", path], 8080)]
        return read_manifest(
            Export("chat", "llama-server", "b7000", servers, 1, "cuda", models=models).render("compose")
        )

    reading = exported(f"{cached(models.model)}/Q8_0.gguf")
    assert reading.baseline() == "/app/llama-server --hf-repo acme/gguf --hf-file Q8_0.gguf --host 0.0.0.0"
    assert (reading.origin.image, reading.origin.mounts) == (
        "ghcr.io/ggml-org/llama.cpp:server-cuda-b7000",
        (),
    )
    made = models.model.folder(Path("/cache")) / "made-1/Q8_0.gguf"
    reading = exported(str(made))
    recipe = Recipe(name="chat", models=models, context=None, candidate=Candidate(engine="llama-server"))
    assert cached_paths(reading.words, recipe) == [str(made)]
    assert [mount.source for mount in reading.origin.mounts] == [str(made.parent)]
