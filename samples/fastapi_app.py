"""The package in POLU_PACKAGE behind HTTP. docs/walkthrough.md shows how to start it."""

import io
import os
from contextlib import suppress

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from polu_export import PoluError, Prediction, Predictor

MAX_BYTES = 50_000_000
# A small file can hold a huge picture, or a thin one that resizing makes huge.
MAX_PIXELS, MAX_PROPORTION = 52_000_000, 100

# One thread for each request: the workers and their requests already share out the cores.
predictor = Predictor(os.environ["POLU_PACKAGE"], os.environ.get("POLU_FILE"), threads=1)
app = FastAPI()


def is_too_large(picture: bytearray) -> bool:
    """By its header. If that cannot be read, `predict` says why."""
    with suppress(Exception):
        try:
            short, long = sorted(Image.open(io.BytesIO(picture)).size)
        except Image.DecompressionBombError:
            return True
        return short * long > MAX_PIXELS or long > MAX_PROPORTION * short
    return False


@app.post("/predict")
async def predict(request: Request, top: int = 1) -> list[Prediction]:
    picture = bytearray()
    async for chunk in request.stream():
        picture += chunk
        if len(picture) > MAX_BYTES:
            raise HTTPException(413, "the picture is larger than 50 MB")
    if await run_in_threadpool(is_too_large, picture):
        raise HTTPException(413, "the picture has over 52 million pixels, or is too thin")
    try:
        return await run_in_threadpool(predictor.predict, picture, top)
    except PoluError as error:
        raise HTTPException(400, str(error)) from None
