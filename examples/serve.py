"""An HTTP service, on Flask, for any archive that `pt2kit export` made of a pretrained model.

flask --app "examples/serve.py:create_app('model.pt2')" run

curl localhost:5000/answer -F text="A fine film."
curl localhost:5000/answer -F image=@cat.jpg
curl -N localhost:5000/reply -F text="Why is the sky blue?" -F max_tokens=100
"""

from flask import Flask, Response, request

import pt2kit
from pt2kit.errors import InputError


def create_app(path, runtime="python"):
    pipeline = pt2kit.Pipeline(pt2kit.load_modules(path, runtime, mmap=True))
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 16 << 20

    @app.post("/answer")
    def answer():
        # A picture is always an upload. A text in its place would be taken for a path.
        if pipeline.task == "image-classification":
            return pipeline(request.files["image"].stream)
        return pipeline(request.form["text"], request.form.get("pair"))

    @app.post("/reply")
    def reply():
        pieces = pipeline.reply(request.form["text"], request.form.get("max_tokens", 256, int))

        def stream():
            try:
                yield from pieces
            except InputError as error:  # The status has been sent by now.
                yield f"\n[{error.problem}]"

        return Response(stream(), mimetype="text/plain")

    @app.errorhandler(InputError)
    def refuse(error):
        return {"error": error.problem}, 400

    return app
