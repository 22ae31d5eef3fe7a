"""Exports, lowers and packages MobileNetV2, and runs the package where tconv and Triton cannot be imported.

`python -m tools.gpu_check.package` needs a GPU or the simulator, and timm. It fails if a kernel does, or if
the logits are not those of the eager model.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import tconv
from tools.main_job.models import classifier

DEPLOYED = """
import sys
sys.modules["tconv"] = sys.modules["triton"] = None
import torch

folder = sys.argv[1]
torch.backends.cudnn.allow_tf32 = False
model = torch._inductor.aoti_load_package(f"{folder}/model.pt2")
torch.save(model(torch.load(f"{folder}/images.pt")), f"{folder}/logits.pt")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    given = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    model, weights, photographs = classifier()
    images = F.interpolate(photographs, given.size, mode="area")[torch.arange(given.batch) % len(photographs)]
    images = images.to("cuda", memory_format=torch.channels_last)
    model = model.eval().to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        expected = model(images)
        with tconv.warm_up():
            torch.compile(model, backend="tconv")(images)
        program = torch.export.export(model, (images,))
        print(report := tconv.lower(program, strict=True), flush=True)
        if all(row.served_by == "torch" for row in report.rows):
            sys.exit("PyTorch has won every layer, so the package would hold no kernel.")
        torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        torch.save(images, Path(folder, "images.pt"))
        subprocess.run([sys.executable, "-c", DEPLOYED, folder], cwd=folder, check=True)
        logits = torch.load(Path(folder, "logits.pt"))
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
    print(f"With {weights} weights, the logits lie within {(logits - expected).abs().max():.1e} of eager's.")


if __name__ == "__main__":
    main()
