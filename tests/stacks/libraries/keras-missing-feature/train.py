import os

os.environ["KERAS_BACKEND"] = "torch"
import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.rand(64, 6).astype("float32")
y = (x.sum(1, keepdims=True)).astype("float32")
x[43, 2] = float("nan")  # an empty cell
model = keras.Sequential(
    [
        keras.Input((6,)),
        keras.layers.Dense(16, activation="relu", name="hidden"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(1, name="head"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), loss="mse")
report = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: print(f"step {i} loss {logs['loss']:.6f}"))
model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=[report])
