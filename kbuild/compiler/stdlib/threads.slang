// The launch, barriers and waves. A wave is a warp of 32 threads on every back end.

uint3 cudaThreadIdx() { return { __op("thread_index.0"), __op("thread_index.1"), __op("thread_index.2") }; }
uint3 cudaBlockIdx() { return { __op("block_index.0"), __op("block_index.1"), __op("block_index.2") }; }
uint3 cudaBlockDim() { return { __op("block_size.0"), __op("block_size.1"), __op("block_size.2") }; }
uint3 cudaGridDim() { return { __op("grid_size.0"), __op("grid_size.1"), __op("grid_size.2") }; }

void GroupMemoryBarrierWithGroupSync() { __op("barrier"); }
void AllMemoryBarrierWithGroupSync() { __op("barrier"); }
void DeviceMemoryBarrierWithGroupSync() { __op("barrier"); }
void GroupMemoryBarrier() { __op("fence.block"); }
void AllMemoryBarrier() { __op("fence.device"); }
void DeviceMemoryBarrier() { __op("fence.device"); }

typealias WaveMask = uint;
uint WaveGetLaneCount() { return 32; }
uint WaveGetLaneIndex() { return __threadRank() % 32; }
uint WaveGetWaveIndex() { return __threadRank() / 32; }
uint WaveGetNumWaves() { return (__fold("mul", cudaBlockDim()) + 31) / 32; }
uint __threadRank() { return cudaThreadIdx().x + cudaBlockDim().x * (cudaThreadIdx().y + cudaBlockDim().y * cudaThreadIdx().z); }
uint __lowerLanes() { return (1u << WaveGetLaneIndex()) - 1; }
WaveMask WaveGetActiveMask() { return __op("active_mask"); }
WaveMask WaveGetConvergedMask() { return __op("active_mask"); }
uint4 WaveGetActiveMulti() { return { __op("active_mask"), 0, 0, 0 }; }
uint4 WaveGetConvergedMulti() { return WaveGetActiveMulti(); }
uint WaveCountBits(uint4 mask) { return countbits(mask.x); }

void AllMemoryBarrierWithWaveMaskSync(WaveMask mask) { __op("wave_sync", mask); }
void GroupMemoryBarrierWithWaveMaskSync(WaveMask mask) { __op("wave_sync", mask); }
void AllMemoryBarrierWithWaveSync() { __op("wave_sync", __op("active_mask")); }
void GroupMemoryBarrierWithWaveSync() { __op("wave_sync", __op("active_mask")); }

bool WaveMaskIsFirstLane(WaveMask mask) { return firstbitlow(mask) == WaveGetLaneIndex(); }
WaveMask WaveMaskBallot(WaveMask mask, bool condition) { return __op("wave_ballot", mask, condition); }
bool WaveMaskAnyTrue(WaveMask mask, bool condition) { return WaveMaskBallot(mask, condition) != 0; }
bool WaveMaskAllTrue(WaveMask mask, bool condition) { return WaveMaskBallot(mask, !condition) == 0; }
uint WaveMaskCountBits(WaveMask mask, bool condition) { return countbits(WaveMaskBallot(mask, condition)); }
uint WaveMaskPrefixCountBits(WaveMask mask, bool condition) { return countbits(WaveMaskBallot(mask, condition) & __lowerLanes()); }
WaveMask WaveMaskMatch<T : __NumericType>(WaveMask mask, T value) { return __fold("and", __op("wave_match", mask, value)); }
bool WaveMaskAllEqual<T : __NumericType>(WaveMask mask, T value) { return WaveMaskAllTrue(mask, all(value == WaveMaskReadLaneFirst(mask, value))); }
T WaveMaskReadLaneAt<T : __NumericType>(WaveMask mask, T value, int lane) { return __op("wave_read", mask, value, uint(lane) % 32); }
T WaveMaskShuffle<T : __NumericType>(WaveMask mask, T value, int lane) { return WaveMaskReadLaneAt(mask, value, lane); }
T WaveMaskBroadcastLaneAt<T : __NumericType>(WaveMask mask, T value, int lane) { return WaveMaskReadLaneAt(mask, value, lane); }
T WaveMaskReadLaneFirst<T : __NumericType>(WaveMask mask, T value) { return WaveMaskReadLaneAt(mask, value, firstbitlow(mask)); }
T WaveMaskSum<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.add", mask, value); }
T WaveMaskProduct<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.mul", mask, value); }
T WaveMaskMin<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.min", mask, value); }
T WaveMaskMax<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.max", mask, value); }
T WaveMaskBitAnd<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.and", mask, value); }
T WaveMaskBitOr<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.or", mask, value); }
T WaveMaskBitXor<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_reduce.xor", mask, value); }
T WaveMaskPrefixSum<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_prefix.add", mask, value); }
T WaveMaskPrefixProduct<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __op("wave_prefix.mul", mask, value); }
T WaveMaskPrefixBitAnd<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_prefix.and", mask, value); }
T WaveMaskPrefixBitOr<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_prefix.or", mask, value); }
T WaveMaskPrefixBitXor<T : IInteger & __NumericType>(WaveMask mask, T value) { return __op("wave_prefix.xor", mask, value); }

bool WaveIsFirstLane() { return WaveMaskIsFirstLane(WaveGetActiveMask()); }
uint4 WaveActiveBallot(bool condition) { return { WaveMaskBallot(WaveGetActiveMask(), condition), 0, 0, 0 }; }
bool WaveActiveAnyTrue(bool condition) { return WaveMaskAnyTrue(WaveGetActiveMask(), condition); }
bool WaveActiveAllTrue(bool condition) { return WaveMaskAllTrue(WaveGetActiveMask(), condition); }
uint WaveActiveCountBits(bool condition) { return WaveMaskCountBits(WaveGetActiveMask(), condition); }
uint WavePrefixCountBits(bool condition) { return WaveMaskPrefixCountBits(WaveGetActiveMask(), condition); }
uint4 WaveMatch<T : __NumericType>(T value) { return { WaveMaskMatch(WaveGetActiveMask(), value), 0, 0, 0 }; }
bool WaveActiveAllEqual<T : __NumericType>(T value) { return WaveMaskAllEqual(WaveGetActiveMask(), value); }
T WaveReadLaneAt<T : __NumericType>(T value, int lane) { return WaveMaskReadLaneAt(WaveGetActiveMask(), value, lane); }
T WaveShuffle<T : __NumericType>(T value, int lane) { return WaveReadLaneAt(value, lane); }
T WaveBroadcastLaneAt<T : __NumericType>(T value, int lane) { return WaveReadLaneAt(value, lane); }
T WaveRotate<T : __NumericType>(T value, uint distance) { return WaveReadLaneAt(value, WaveGetLaneIndex() + distance); }
T WaveReadLaneFirst<T : __NumericType>(T value) { return WaveMaskReadLaneFirst(WaveGetActiveMask(), value); }
T WaveActiveSum<T : IArithmetic & __NumericType>(T value) { return WaveMaskSum(WaveGetActiveMask(), value); }
T WaveActiveProduct<T : IArithmetic & __NumericType>(T value) { return WaveMaskProduct(WaveGetActiveMask(), value); }
T WaveActiveMin<T : IArithmetic & __NumericType>(T value) { return WaveMaskMin(WaveGetActiveMask(), value); }
T WaveActiveMax<T : IArithmetic & __NumericType>(T value) { return WaveMaskMax(WaveGetActiveMask(), value); }
T WaveActiveBitAnd<T : IInteger & __NumericType>(T value) { return WaveMaskBitAnd(WaveGetActiveMask(), value); }
T WaveActiveBitOr<T : IInteger & __NumericType>(T value) { return WaveMaskBitOr(WaveGetActiveMask(), value); }
T WaveActiveBitXor<T : IInteger & __NumericType>(T value) { return WaveMaskBitXor(WaveGetActiveMask(), value); }
T WavePrefixSum<T : IArithmetic & __NumericType>(T value) { return WaveMaskPrefixSum(WaveGetActiveMask(), value); }
T WavePrefixProduct<T : IArithmetic & __NumericType>(T value) { return WaveMaskPrefixProduct(WaveGetActiveMask(), value); }
T WavePrefixBitAnd<T : IInteger & __NumericType>(T value) { return WaveMaskPrefixBitAnd(WaveGetActiveMask(), value); }
T WavePrefixBitOr<T : IInteger & __NumericType>(T value) { return WaveMaskPrefixBitOr(WaveGetActiveMask(), value); }
T WavePrefixBitXor<T : IInteger & __NumericType>(T value) { return WaveMaskPrefixBitXor(WaveGetActiveMask(), value); }

// Slang has none of these, so programs may have their own, which hide them.
[__yields] T BlockSum<T : IArithmetic & __NumericType>(T value) { return __op("block_reduce.add", value); }
[__yields] T BlockMin<T : IArithmetic & __NumericType>(T value) { return __op("block_reduce.min", value); }
[__yields] T BlockMax<T : IArithmetic & __NumericType>(T value) { return __op("block_reduce.max", value); }
[__yields] T BlockPrefixSum<T : IArithmetic & __NumericType>(T value) { return __op("block_prefix.add", value); }

uint WaveMultiPrefixCountBits(bool condition, uint4 mask) { return WaveMaskPrefixCountBits(mask.x, condition); }
T WaveMultiSum<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskSum(mask.x, value); }
T WaveMultiProduct<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskProduct(mask.x, value); }
T WaveMultiMin<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskMin(mask.x, value); }
T WaveMultiMax<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskMax(mask.x, value); }
T WaveMultiBitAnd<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskBitAnd(mask.x, value); }
T WaveMultiBitOr<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskBitOr(mask.x, value); }
T WaveMultiBitXor<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskBitXor(mask.x, value); }
T WaveMultiPrefixSum<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixSum(mask.x, value); }
T WaveMultiPrefixProduct<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixProduct(mask.x, value); }
T WaveMultiPrefixBitAnd<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitAnd(mask.x, value); }
T WaveMultiPrefixBitOr<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitOr(mask.x, value); }
T WaveMultiPrefixBitXor<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitXor(mask.x, value); }

uint4 WaveGetLaneEqMask() { return { 1u << WaveGetLaneIndex(), 0, 0, 0 }; }
uint4 WaveGetLaneLtMask() { return { __lowerLanes(), 0, 0, 0 }; }
uint4 WaveGetLaneLeMask() { return { __lowerLanes() << 1 | 1, 0, 0, 0 }; }
uint4 WaveGetLaneGeMask() { return { ~__lowerLanes(), 0, 0, 0 }; }
uint4 WaveGetLaneGtMask() { return { ~__lowerLanes() << 1, 0, 0, 0 }; }

T QuadReadLaneAt<T : __NumericType>(T value, uint lane) { return WaveReadLaneAt(value, WaveGetLaneIndex() & ~3u | lane & 3); }
T QuadReadAcrossX<T : __NumericType>(T value) { return WaveReadLaneAt(value, WaveGetLaneIndex() ^ 1); }
T QuadReadAcrossY<T : __NumericType>(T value) { return WaveReadLaneAt(value, WaveGetLaneIndex() ^ 2); }
T QuadReadAcrossDiagonal<T : __NumericType>(T value) { return WaveReadLaneAt(value, WaveGetLaneIndex() ^ 3); }
bool QuadAny(bool condition) { return (WaveActiveBallot(condition).x >> (WaveGetLaneIndex() & ~3u) & 15) != 0; }
bool QuadAll(bool condition) { return !QuadAny(!condition); }

// The lowest lane, which has none before it, gets the type's largest or smallest value.
[__elementwise] [Differentiable] T __prefixExtreme<T : __BuiltinArithmeticType>(const bool largest, const WaveMask mask, const T value)
{
    T extreme = largest ? T.minValue : T.maxValue;
    for (uint rest = mask; rest != 0; rest &= rest - 1)
    {
        let other = WaveMaskReadLaneAt(mask, value, firstbitlow(rest));
        if (firstbitlow(rest) < WaveGetLaneIndex())
            extreme = largest ? max(extreme, other) : min(extreme, other);
    }
    return extreme;
}

T WaveMaskPrefixMin<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __prefixExtreme(false, mask, value); }
T WavePrefixMin<T : IArithmetic & __NumericType>(T value) { return WaveMaskPrefixMin(WaveGetActiveMask(), value); }
T WaveMultiPrefixExclusiveMin<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixMin(mask.x, value); }
T WaveMultiPrefixInclusiveMin<T : IArithmetic & __NumericType>(T value, uint4 mask) { return min(WaveMaskPrefixMin(mask.x, value), value); }
T WaveMaskPrefixMax<T : IArithmetic & __NumericType>(WaveMask mask, T value) { return __prefixExtreme(true, mask, value); }
T WavePrefixMax<T : IArithmetic & __NumericType>(T value) { return WaveMaskPrefixMax(WaveGetActiveMask(), value); }
T WaveMultiPrefixExclusiveMax<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixMax(mask.x, value); }
T WaveMultiPrefixInclusiveMax<T : IArithmetic & __NumericType>(T value, uint4 mask) { return max(WaveMaskPrefixMax(mask.x, value), value); }
T WaveMultiPrefixExclusiveSum<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixSum(mask.x, value); }
T WaveMultiPrefixInclusiveSum<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixSum(mask.x, value) + value; }
T WaveMultiPrefixExclusiveProduct<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixProduct(mask.x, value); }
T WaveMultiPrefixInclusiveProduct<T : IArithmetic & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixProduct(mask.x, value) * value; }
T WaveMultiPrefixExclusiveBitAnd<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitAnd(mask.x, value); }
T WaveMultiPrefixInclusiveBitAnd<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitAnd(mask.x, value) & value; }
T WaveMultiPrefixExclusiveBitOr<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitOr(mask.x, value); }
T WaveMultiPrefixInclusiveBitOr<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitOr(mask.x, value) | value; }
T WaveMultiPrefixExclusiveBitXor<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitXor(mask.x, value); }
T WaveMultiPrefixInclusiveBitXor<T : IInteger & __NumericType>(T value, uint4 mask) { return WaveMaskPrefixBitXor(mask.x, value) ^ value; }
