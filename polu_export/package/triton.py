"""A model repository for the Triton Inference Server, inside the package."""

from polu_export.package.artifacts import Artifact
from polu_export.package.contract import Contract
from polu_export.package.manifest import TRITON
from polu_export.util.text import printable

MAX_BATCH = 64
_LABELS = "labels.txt"


def repository(
    artifact: Artifact, content: bytes, contract: Contract, outputs: list[int]
) -> dict[str, bytes]:
    """The files of one model, which is named by the artifact's key.

    `outputs` are the sizes that onnxruntime reports, with which Triton compares its own.
    """
    inputs = list(contract.file_shape)
    if contract.resizes:
        inputs = [-1, -1, 3]
    elif contract.dynamic_size:
        first = 0 if contract.dtype == "uint8" else 1
        inputs[first : first + 2] = -1, -1
    # Triton labels the largest output, which for a binary classifier is always its only one.
    labels = contract.classes if contract.task != "binary" else None
    labelled = f'\n  label_filename: "{_LABELS}"' if labels else ""
    configuration = f"""\
name: "{artifact.key}"
backend: "onnxruntime"
max_batch_size: {MAX_BATCH}
input {{
  name: "{contract.input}"
  data_type: {"TYPE_UINT8" if contract.dtype == "uint8" else "TYPE_FP32"}
  dims: {inputs}
}}
output {{
  name: "{contract.output}"
  data_type: TYPE_FP32
  dims: {outputs}{labelled}
}}
optimization {{
  execution_accelerators {{
    gpu_execution_accelerator {{
      name: "cuda"
      parameters {{ key: "use_tf32" value: "0" }}
    }}
  }}
}}
dynamic_batching {{
  max_queue_delay_microseconds: 100
}}
"""
    files = {"config.pbtxt": configuration.encode(), "1/model.onnx": content}
    if labels:
        files[_LABELS] = "".join(f"{printable(name)}\n" for name in labels).encode()
    return {f"{TRITON}{artifact.key}/{name}": data for name, data in files.items()}
