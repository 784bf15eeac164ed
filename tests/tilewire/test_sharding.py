from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tilewire.model.catalog import describe
from tilewire.sharding import plan_shards


@given(
    kv_heads=st.integers(1, 8),
    group=st.integers(1, 8),
    size=st.integers(64, 30_000),
    data=st.data(),
)
def test_shards_cover_everything_once_and_keep_each_head_with_its_kv_head(
    tiny, kv_heads, group, size, data
):
    heads = kv_heads * group
    spec = replace(
        describe(tiny).language, heads=heads, kv_heads=kv_heads, mlp_width=size, vocabulary=size + 1
    )
    shards = plan_shards(spec, data.draw(st.integers(1, heads)))
    for part, total in ("heads", heads), ("mlp", size), ("vocabulary", size + 1):
        assert [index for shard in shards for index in getattr(shard, part)] == [*range(total)]
        assert all(getattr(shard, part) for shard in shards)
    for shard in shards:
        local_group = len(shard.heads) // len(shard.kv_heads)
        paired = [shard.kv_heads[index // local_group] for index in range(len(shard.heads))]
        assert paired == [head // group for head in shard.heads]
