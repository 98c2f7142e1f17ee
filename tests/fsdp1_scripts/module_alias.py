import torch.distributed.fsdp as fs
import torch.distributed.fsdp.wrap as wrapping
import toy


def build() -> fs.FullyShardedDataParallel:
    return fs.FullyShardedDataParallel(
        toy.Net(),
        None,
        fs.ShardingStrategy.SHARD_GRAD_OP,
        auto_wrap_policy=wrapping.ModuleWrapPolicy([toy.Block]),
        device_id=toy.device,
    )


def main():
    net = build()
    assert isinstance(net, fs.FullyShardedDataParallel)
    toy.report(len(net.module.blocks))
    toy.fit(net)


if __name__ == "__main__":
    main()
