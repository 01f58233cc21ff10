"""The README inside a package."""

from polu_export.package.manifest import (
    FAST,
    GOLDEN,
    INT8,
    MANIFEST,
    PLAIN,
    PT2,
    TORCHSCRIPT,
    Contract,
)
from polu_export.util.markdown import table

_PURPOSES = {
    PLAIN: "The network as it was defined, with one `polu::PoLU` node for each PoLU.",
    FAST: "The same network in plain operators, rewritten for speed. Serve this one.",
    INT8: "Quantised: faster still, with slightly different logits.",
    TORCHSCRIPT: "For `torch.jit.load`.",
    PT2: "For `torch.export.load`.",
    GOLDEN: "Synthetic inputs and the logits that they should give.",
    MANIFEST: "Checksums, the input contract, class names and parity results.",
}
_SNIPPETS = {
    FAST: (
        "import numpy as np\nimport onnxruntime as ort\n\n"
        'session = ort.InferenceSession("{name}")\n'
        "batch = np.random.rand(1, {shape}).astype(np.float32)\n"
        'logits = session.run(["logits"], {{"input": batch}})[0]\n'
    ),
    TORCHSCRIPT: 'import torch\n\nlogits = torch.jit.load("{name}")(torch.rand(1, {shape}))\n',
    PT2: 'import torch\n\nlogits = torch.export.load("{name}").module()(torch.rand(1, {shape}))\n',
}


def package_readme(models: list[str], contract: Contract) -> str:
    name = next(name for name in _SNIPPETS if name in models)
    snippet = _SNIPPETS[name].format(name=name, shape=", ".join(map(str, contract.shape)))
    rows = [(f"`{file}`", _PURPOSES[file]) for file in [*models, GOLDEN, MANIFEST]]
    return (
        "# Model package\n\n"
        f"Input `input`: {contract.describe()}.\n"
        f"Output `logits`: float32 [batch, {contract.class_count}].\n\n"
        f"```python\n{snippet}print(logits.argmax(1))\n```\n\n"
        "Run `polu-export check .` on the machine that will serve it.\n\n"
        f"{table(['file', 'purpose'], rows)}\n"
    )
