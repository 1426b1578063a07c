"""`ddpm train` and `ddpm prepare`."""

import ddpm
from ddpm.api.training import plan_run
from ddpm.cli import options as shared
from ddpm.cli.options import Command, Options


class Train(Command):
    """Train a model, or resume its run."""

    required = ("config",)

    def define(self, options: Options) -> None:
        options.text("config", "A YAML file, or a preset's name such as quickstart.")
        options.text("workdir", "The run's folder. Default: runs/<config name>.")
        options.text("data", "The images to train on, in place of data.source.")
        options.text("init_from", "Start from the weights of anything that --ckpt takes.")
        options.switch("profile", "Record a second of training for TensorBoard's profiler.")
        options.texts("set", "Change a setting, as key=value. Repeatable.")
        shared.define_devices(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        config, workdir = plan_run(options.config, options.workdir, options.data, options.set)
        ddpm.train(config, workdir, **options.pick("init_from", "profile"), strategy=shared.strategy(options))
        print(workdir)


class Prepare(Command):
    """Report on a data set, and write exactly what training will see."""

    required = ("data",)

    def define(self, options: Options) -> None:
        options.text("data", "A folder, zip, array file, TFRecords or tensorflow-datasets name.")
        options.text("image_size", "One side, or HEIGHTxWIDTH. Default: the images' own size.")
        options.whole("channels", "1 for grey, 3 for colour. Default: an array's own, or 3.")
        options.text("split", "Which split to read, if the source has splits, or `all` for a whole folder.", "train")
        options.text("tfds_dir", "The tensorflow-datasets data folder.")
        options.text("out", "The .npz file to write. Without it there is only the report.")
        shared.define_overwrite(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        settings = options.pick("channels", "split", "tfds_dir", "overwrite")
        print(ddpm.prepare(options.data, options.out, image_size=shared.image_size(options), **settings).summary(None))
