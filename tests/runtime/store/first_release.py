"""A store as release 0.1.0 wrote it. Never regenerate this: later releases must open these very bytes."""

from base64 import b64decode

# Was served from a PATH, as local.onnx.
LOCAL_MODEL = b64decode(
    "CAk6QgoNCgF4EgF5IgNOZWc6ABIFZ3JhcGhaFAoBeBIPCg0IARIJCgMSAU4KAggCYhQKAXkSDwoNCAESCQoDEgFOCgII"
    "AkIECgAQEkIOCgphaS5vbm54Lm1sEAM="
)
FILES = {
    "blobs/3b1c1c82a643a9517481a1b0dbe66da8": b64decode(
        "UEsDBBQAAAAIANhLIl5hxYo4SwAAAFwAAAAKAAAAbW9kZWwub25ueOPgtHLi4uVirBBirFRi9ktNt2IQYk0vSizIiBIB"
        "ifJz8XIwCnFyMQsx+nExcTAlAUUrMUSdWLgYBISc+Li4EjP18vPyKvRycwSYAVBLAwQUAAAACADYSyJeIZAi8QoAAAAI"
        "AAAACgAAAGxhYmVscy50eHRLTizhSslP5wIAUEsBAhQDFAAAAAgA2EsiXmHFijhLAAAAXAAAAAoAAAAAAAAAAAAAAIAB"
        "AAAAAG1vZGVsLm9ubnhQSwECFAMUAAAACADYSyJeIZAi8QoAAAAIAAAACgAAAAAAAAAAAAAAgAFzAAAAbGFiZWxzLnR4"
        "dFBLBQYAAAAAAgACAHAAAAClAAAAAAA="
    ),
    "blobs/7ff1e6879f79d77542f0ce16eeb659e2": b64decode(
        "CAk6lwEKGQoBeAoGYmVmb3JlEgVhZnRlciIDQWRkOgAKFgoFYWZ0ZXISAXkiCElkZW50aXR5OgASBWdyYXBoWhMKAXgS"
        "DgoMCAESCAoCCAEKAggCWhgKBmJlZm9yZRIOCgwIARIICgIIAQoCCAJiEwoBeRIOCgwIARIICgIIAQoCCAJiFwoFYWZ0"
        "ZXISDgoMCAESCAoCCAEKAggCQgQKABASQg4KCmFpLm9ubngubWwQAw=="
    ),
    "blobs/850256ad4e0d203a4f43196ab9ee495c": b64decode(
        "CAk6QgoNCgF4EgF5IgNOZWc6ABIFZ3JhcGhaFAoBeBIPCg0IARIJCgMSAU4KAggCYhQKAXkSDwoNCAESCQoDEgFOCgII"
        "AkIECgAQEkIOCgphaS5vbm54Lm1sEAM="
    ),
    "blobs/c5f0e34b602cac656ffc960105b7e8a4": b64decode(
        "UEsDBBQAAAAAANhLIl6/ulYpyAAAAMgAAAAMAAAAb3BzZXJ2ZS5qc29ueyJmb3JtYXQiOjEsInNldHRpbmdzIjp7fSwi"
        "cGlwZWxpbmUiOnsic3RlcHMiOlt7Im1vZGVsIjoibmVnIiwiaW5wdXRzIjp7IngiOiJhIn0sIm91dHB1dHMiOnsieSI6"
        "ImIifSwidmVyc2lvbiI6MX0seyJtb2RlbCI6Im5lZyIsImlucHV0cyI6eyJ4IjoiYiJ9LCJvdXRwdXRzIjp7InkiOiJj"
        "In19XSwib3V0cHV0cyI6WyJjIl19LCJtZW1iZXJzIjpbXX1QSwECFAMUAAAAAADYSyJev7pWKcgAAADIAAAADAAAAAAA"
        "AAAAAAAApIEAAAAAb3BzZXJ2ZS5qc29uUEsFBgAAAAABAAEAOgAAAPIAAAAAAA=="
    ),
    "format.json": (b'{"format":1}'),
    "index/neg@1.batching": (
        b'{"digest":"3063f264a725f7cc5ae09ed5f0be7eae0144946de2e5ee5f803a87b99c81a274","settings":{"ba'
        b'tching":{"max_batch_size":7,"max_queue_delay_ms":1.5,"mode":"off"}}}'
    ),
    "index/neg@1.version": (
        b'{"blob":"850256ad4e0d203a4f43196ab9ee495c","digest":"3063f264a725f7cc5ae09ed5f0be7eae0144946'
        b'de2e5ee5f803a87b99c81a274","settings":{}}'
    ),
    "index/neg@2.example": (
        b'{"digest":"fc433b84847ddadaca5a928654a008f86066316883cafac279b8bed776815657","settings":{"ex'
        b'ample":[["x","FP32",[2,2],"AACAPwAAAEAAAEBAAACAQA=="]]}}'
    ),
    "index/neg@2.version": (
        b'{"blob":"3b1c1c82a643a9517481a1b0dbe66da8","digest":"fc433b84847ddadaca5a928654a008f86066316'
        b'883cafac279b8bed776815657","settings":{"batching":{"max_batch_size":5}}}'
    ),
    "index/neg@3.version": b"",
    "index/sum@1.state": (
        b'{"digest":"c2b472985e72a35588694295a6fa126dc7e861178030c4c43ecb776716013a3c","settings":{"st'
        b'ate":{"links":[{"input":"before","output":"after","initial":["before","FP32",[1,2],"AAAgQQAA'
        b'oEE="]}],"controls":[],"idle_seconds":90.0,"returned":[]}}}'
    ),
    "index/sum@1.version": (
        b'{"blob":"7ff1e6879f79d77542f0ce16eeb659e2","digest":"c2b472985e72a35588694295a6fa126dc7e8611'
        b'78030c4c43ecb776716013a3c","settings":{}}'
    ),
    "index/twice@1.version": (
        b'{"blob":"c5f0e34b602cac656ffc960105b7e8a4","digest":"f307522828b3b92dea612066b601f9c23951ba9'
        b'08ada202302689c58e8ab8d8d","settings":{}}'
    ),
    "index/~25bf8e1a2393f1108d37029b3df55932@1.batching": (
        b'{"digest":"3063f264a725f7cc5ae09ed5f0be7eae0144946de2e5ee5f803a87b99c81a274","settings":{"ba'
        b'tching":{"max_batch_size":3}}}'
    ),
}
