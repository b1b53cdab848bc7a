"""Compare an export with the service, in ONNX Runtime and in OpenVINO.

Each image is tested at its original size, and upscaled to a 12 MP JPEG with sensor noise.
"""

import argparse
import tempfile
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from app.images.discovery import find_images
from testkit.exports import open_export
from testkit.images import encode_image
from testkit.oracles import get_probabilities
from testkit.servers import run_cli, start_server


def upscale_to_12mp(data):
    pixels = np.asarray(Image.open(BytesIO(data)).convert("RGB").resize((4000, 3000)))
    noise = np.random.default_rng(0).integers(-4, 5, (3000, 4000, 1), np.int16)
    image = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
    return encode_image(image, "JPEG", quality=92)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="sRGB images without EXIF rotation")
    parser.add_argument("model")
    parser.add_argument("--image-count", type=int, default=30)
    parser.add_argument("--exact-decoding", action="store_true", help="pass this flag to serve")
    options = parser.parse_args()
    flags = ["--exact-decoding"] if options.exact_decoding else []
    paths = list(find_images(options.directory))
    stride = max(1, len(paths) // options.image_count)
    uploads = [path.read_bytes() for path in paths[::stride]]
    with tempfile.TemporaryDirectory() as output_directory:
        export_path = f"{output_directory}/model.onnx"
        run_cli("export", "--model", options.model, "--out", export_path, check=True)
        runtimes = open_export(export_path)
    image_sets = {"Original size": uploads, "Upscaled to 12 MP": map(upscale_to_12mp, uploads)}
    with start_server("--model", options.model, "--precision", "fp32", *flags) as server:
        for title, images in image_sets.items():
            differences_by_runtime = {name: [] for name in runtimes}
            for data in images:
                pixels = np.array(Image.open(BytesIO(data)).convert("RGB"))[None]
                expected = get_probabilities(server.predict_image(data, top_k=10**6))
                for name, run_export in runtimes.items():
                    differences_by_runtime[name].append(np.abs(run_export(pixels) - expected).max())
            for name, differences in differences_by_runtime.items():
                outlier_count = sum(difference > 0.02 for difference in differences)
                print(
                    f"{title}, {name}: mean {np.mean(differences):.4f}, maximum "
                    f"{max(differences):.4f}, over 0.02 on {outlier_count} of {len(differences)}"
                )


if __name__ == "__main__":
    main()
