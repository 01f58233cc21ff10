"""The package in POLU_PACKAGE behind HTTP. docs/walkthrough.md shows how to start it."""

import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from polu_export import PoluError, Prediction, Predictor

MAX_BYTES = 50_000_000

# One thread for each request: the workers and their requests already share out the cores.
predictor = Predictor(os.environ["POLU_PACKAGE"], os.environ.get("POLU_FILE"), threads=1)
app = FastAPI()


@app.post("/predict")
async def predict(request: Request, top: int = 1) -> list[Prediction]:
    picture = bytearray()
    async for chunk in request.stream():
        picture += chunk
        if len(picture) > MAX_BYTES:
            raise HTTPException(413, "the picture is larger than 50 MB")
    try:
        return await run_in_threadpool(predictor.predict, picture, top)
    except PoluError as error:
        raise HTTPException(400, str(error)) from None
