"""The README inside a package."""

from collections.abc import Sequence

from polu_export.data.sampling import FILTERS
from polu_export.data.tree import EXAMPLE_PICTURE
from polu_export.package.artifacts import FAST, PLAIN, Artifact
from polu_export.package.contract import LUMA, Contract
from polu_export.package.example import ANSWER
from polu_export.package.manifest import GOLDEN, MANIFEST
from polu_export.util.markdown import table

# For each back end: its imports, and how it turns `batch` into `output`.
_RUN = {
    "onnx": (
        'import os\n\nos.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Before it starts.\n'
        "import onnxruntime",
        'session = onnxruntime.InferenceSession("{name}")\n'
        'output = session.run(None, {{"input": batch}})[0][0]',
    ),
    "torchscript": (
        "import torch",
        'output = torch.jit.load("{name}")(torch.tensor(batch))[0].detach().numpy()',
    ),
    "pt2": (
        "import torch",
        'output = torch.export.load("{name}").module()(torch.tensor(batch))[0].detach().numpy()',
    ),
}
_DECODE = """\
def read(path):
    image = ImageOps.exif_transpose(opened := Image.open(path))
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        raise ValueError("use polu-export for pictures with more than 8 bits of grey")
    alpha = image.convert("RGBA").getchannel("A") if opened.has_transparency_data else None
    image = image if image.mode in ("L", "CMYK") else image.convert("RGBA").convert("RGB")
    if profile:
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
"""
_RUNTIMES = (
    f"Load `{FAST.name}` in onnxruntime on a CPU, and in OpenVINO, OpenCV or a browser. "
    f"Load `{PLAIN.name}` in tools that read or convert graphs, and time both on a GPU."
)
_FUNCTION = " It holds PoLU as a local function, which OpenVINO and OpenCV do not load."


def package_readme(artifacts: Sequence[Artifact], contract: Contract, has_polu: bool) -> str:
    """Class names are the user's text, so the snippet reads them and the page holds none."""
    rows = [(f"`{artifact.name}`", artifact.purpose) for artifact in artifacts] + [
        (f"`{GOLDEN}`", "Synthetic inputs and the outputs that they should give."),
        (f"`{MANIFEST}`", "Checksums, the contract with its class names, and parity results."),
    ]
    if contract.takes_pictures:
        purpose = f"A made-up picture. `{ANSWER}` gives its input, its output and its answer."
        rows.append((f"`{EXAMPLE_PICTURE}`", purpose))
    pictures = contract.transform if contract.unit_range else None
    inside = ", which the ONNX files do themselves" * contract.resizes
    sections = [
        "# Model package",
        f"The input `{contract.input}` is {contract.describe()}. "
        + (f"A picture is {pictures.describe()}{inside}. " if pictures else "")
        + f"The output `{contract.output}` is {contract.describe_output()}.",
        f"```python\n{_snippet(FAST if FAST in artifacts else artifacts[0], contract)}\n```",
        "Run `polu-export check .` on the machine that will serve the package.",
        table(["file", "purpose"], rows),
        *[_RUNTIMES + _FUNCTION * has_polu] * (FAST in artifacts),
    ]
    return "\n\n".join(sections) + "\n"


def _snippet(artifact: Artifact, contract: Contract) -> str:
    contract = contract if artifact.format.any_size else contract.of_one_size()
    library, run = _RUN[artifact.format.backend]
    run = run.format(name=artifact.name)
    if not (contract.transform and contract.unit_range):
        batch = f"batch = np.zeros({(1, *contract.shape)}, np.float32)  # Put your input here."
        return f"import numpy as np\n{library}\n\n{batch}\n{run}\nprint(output)"
    opencv = "" if contract.transform.antialias or contract.resizes else "import cv2\n"
    imports = f"import io\nimport json\nimport sys\n\n{opencv}import numpy as np\n{library}\n"
    return "\n".join(
        [
            f"{imports}from PIL import Image, ImageCms, ImageOps\n\n",
            _DECODE + "\n".join(f"    {line}" for line in _resize(contract)) + "\n\n",
            'batch = read(sys.argv[1] if sys.argv[1:] else "picture.jpg")',
            run,
            *_answer(contract),
        ]
    )


def _resize(contract: Contract) -> list[str]:
    if contract.resizes:
        return ["return np.asarray(image)[None]"]
    transform = contract.for_pictures()
    (height, width), (rows, columns) = transform.resize, transform.crop
    halve = "int" if transform.round_down else "round"
    lines = [f"width, height = {width}, {height}"]
    if not transform.stretch:
        lines = [
            f"width = max({width}, {height} * image.width // image.height)",
            f"height = max({height}, {width} * image.height // image.width)",
        ]
    method = f"Image.Resampling.{transform.interpolation.upper()}"
    resized = f"image.resize((width, height), {method})"
    if not transform.antialias:
        method = f"interpolation=cv2.{FILTERS[transform.interpolation][1]}"
        resized = f"cv2.resize(np.asarray(image), (width, height), {method})"
    lines += [
        f"image = {resized}",
        f"left, top = {halve}((width - {columns}) / 2), {halve}((height - {rows}) / 2)",
        f"pixels = np.asarray(image)[None, top : top + {rows}, left : left + {columns}]",
    ]
    if len(contract.shape) == 2:
        return [*lines, f"return (pixels @ {list(LUMA)} / 255).astype(np.float32)"]
    if contract.colours == 1:
        lines.append(f"pixels = (pixels * {list(LUMA)}).sum(axis=3, keepdims=True)")
    if contract.dtype == "uint8":
        return [*lines, "return np.rint(pixels).astype(np.uint8)"]
    return [*lines, "return (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)"]


def _answer(contract: Contract) -> list[str]:
    if contract.task == "features":
        return ["print(output)"]
    formula = {"probabilities": "output", "log-probabilities": "np.exp(output)"}.get(
        contract.values,
        "np.exp(output - np.logaddexp.reduce(output))"
        if contract.task == "classes"
        else "np.exp(-np.logaddexp(0, -output))",
    )
    return [
        f"probabilities = {formula}",
        *["probabilities = np.append(1 - probabilities, probabilities)"]
        * (contract.task == "binary"),
        f'with open("{MANIFEST}", encoding="utf-8") as file:',
        '    classes = json.load(file)["contract"]["classes"]',
        "best = int(probabilities.argmax())",
        "print(classes[best] if classes else best, probabilities[best])",
    ]
