"""The papers' models written in Keras, with dropreg's layer names, for parity and timing."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers, regularizers


def mlp(features, hidden, outputs, *, keep=1.0, batch_norm=False, l1=0.0, l2=0.0, constraint=None):
    """An MLP with logits for outputs. Constraints act on hidden layers, penalties on all."""
    penalty = regularizers.L1L2(l1, l2) if l1 or l2 else None
    x = inputs = keras.Input((features,))
    for index, width in enumerate(hidden):
        name = f"hidden_{index}"
        x = layers.Dense(
            width, kernel_regularizer=penalty, kernel_constraint=constraint, name=name
        )(x)
        if batch_norm:
            x = layers.BatchNormalization(name=f"{name}_norm")(x)
        x = layers.ReLU()(x)
        if keep < 1:
            x = layers.Dropout(1 - keep)(x)
    return keras.Model(inputs, layers.Dense(outputs, kernel_regularizer=penalty, name="output")(x))


def residual_concat(features, width=512):
    inputs, branches = keras.Input((features,)), []
    for side, penalty in (("left", regularizers.L1(1e-4)), ("right", regularizers.L2(1e-4))):
        x = first = layers.Dense(width, "relu", kernel_regularizer=penalty, name=f"{side}_0")(
            inputs
        )
        for index, activation in ((1, "relu"), (2, "relu"), (3, None)):
            x = layers.Dense(width, activation, kernel_regularizer=penalty, name=f"{side}_{index}")(
                x
            )
        branches.append(layers.ReLU()(layers.Add()([first, x])))
    merged = layers.Dense(128, "relu", name="merge")(layers.Concatenate()(branches))
    return keras.Model(inputs, layers.Dense(1, name="output")(merged))


def compiled(model, optimizer, loss=None):
    binary = model.output_shape[-1] == 1
    losses = keras.losses
    default = losses.BinaryCrossentropy if binary else losses.SparseCategoricalCrossentropy
    model.compile(optimizer, loss or default(from_logits=True))
    return model
