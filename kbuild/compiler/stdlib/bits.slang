// Integers as bits, and floats as integers.

[__elementwise] uint countbits<T : __BuiltinIntegerType>(T x) { return __op("popcount", __word(x)); }
[__elementwise] T reversebits<T : __BuiltinIntegerType>(T x) { return T(__op("bit_reverse", __word(x)) >> 8 * (sizeof(__word(x)) - sizeof(T))); }
// Both give all ones if there is no such bit. A negative number's highest bit is its highest zero.
[__elementwise] uint firstbithigh<T : __BuiltinIntegerType>(T x) { return __op("bit_length", __word(x < T(0) ? ~x : x)) - 1; }
[__elementwise] uint firstbitlow<T : __BuiltinIntegerType>(T x) { return __op("bit_length", __word(x & -x)) - 1; }
[__elementwise] T bitfieldExtract<T : __BuiltinIntegerType>(T x, uint offset, uint bits) { return bits == 0 ? T(0) : T(x << (8 * sizeof(T) - offset - bits)) >> (8 * sizeof(T) - bits); }
[__elementwise] T bitfieldInsert<T : __BuiltinIntegerType>(T x, T field, uint offset, uint bits) { return x ^ ((x ^ field << offset) & ~(~T(0) << bits) << offset); }

[__elementwise] float asfloat(float x) { return x; }
[__elementwise] float asfloat(int x) { return bit_cast<float>(x); }
[__elementwise] float asfloat(uint x) { return bit_cast<float>(x); }
[__elementwise] int asint(int x) { return x; }
[__elementwise] int asint(uint x) { return int(x); }
[__elementwise] int asint(float x) { return bit_cast<int>(x); }
[__elementwise] uint asuint(uint x) { return x; }
[__elementwise] uint asuint(int x) { return uint(x); }
[__elementwise] uint asuint(float x) { return bit_cast<uint>(x); }
void asuint(double x, out uint low, out uint high) { (low = bit_cast<uint2>(x).x, high = bit_cast<uint2>(x).y); }
[__elementwise] double asdouble(uint low, uint high) { return bit_cast<double>(uint2(low, high)); }
[__elementwise] half asfloat16(half x) { return x; }
[__elementwise] half asfloat16(int16_t x) { return bit_cast<half>(x); }
[__elementwise] half asfloat16(uint16_t x) { return bit_cast<half>(x); }
[__elementwise] int16_t asint16(int16_t x) { return x; }
[__elementwise] int16_t asint16(uint16_t x) { return int16_t(x); }
[__elementwise] int16_t asint16(half x) { return bit_cast<int16_t>(x); }
[__elementwise] uint16_t asuint16(uint16_t x) { return x; }
[__elementwise] uint16_t asuint16(int16_t x) { return uint16_t(x); }
[__elementwise] uint16_t asuint16(half x) { return bit_cast<uint16_t>(x); }
[__elementwise] float f16tof32(uint x) { return bit_cast<half>(uint16_t(x)); }
[__elementwise] float f16tof32(half x) { return x; }
[__elementwise] uint f32tof16(float x) { return bit_cast<uint16_t>(half(x)); }
[__elementwise] half f32tof16_(float x) { return half(x); }
uint packHalf2x16(float2 x) { return bit_cast<uint>(half2(x)); }
float2 unpackHalf2x16ToFloat(uint x) { return bit_cast<half2>(x); }
half2 unpackHalf2x16ToHalf(uint x) { return bit_cast<half2>(x); }
uint packUnorm4x8(float4 x) { return bit_cast<uint>(uint8_t4(round(saturate(x) * 255))); }
uint packSnorm4x8(float4 x) { return bit_cast<uint>(int8_t4(round(clamp(x, -1, 1) * 127))); }
uint packUnorm2x16(float2 x) { return bit_cast<uint>(uint16_t2(round(saturate(x) * 65535))); }
uint packSnorm2x16(float2 x) { return bit_cast<uint>(int16_t2(round(clamp(x, -1, 1) * 32767))); }
float4 unpackUnorm4x8ToFloat(uint x) { return float4(bit_cast<uint8_t4>(x)) / 255; }
float4 unpackSnorm4x8ToFloat(uint x) { return max(float4(bit_cast<int8_t4>(x)) / 127, -1); }
float2 unpackUnorm2x16ToFloat(uint x) { return float2(bit_cast<uint16_t2>(x)) / 65535; }
float2 unpackSnorm2x16ToFloat(uint x) { return max(float2(bit_cast<int16_t2>(x)) / 32767, -1); }
uint dot4add_u8packed(uint x, uint y, uint sum) { return sum + dot(uint4(bit_cast<uint8_t4>(x)), uint4(bit_cast<uint8_t4>(y))); }
int dot4add_i8packed(uint x, uint y, int sum) { return sum + dot(int4(bit_cast<int8_t4>(x)), int4(bit_cast<int8_t4>(y))); }
float dot2add(half2 x, half2 y, float sum) { return sum + dot(float2(x), float2(y)); }

half4 unpackUnorm4x8ToHalf(uint x) { return unpackUnorm4x8ToFloat(x); }
half4 unpackSnorm4x8ToHalf(uint x) { return unpackSnorm4x8ToFloat(x); }
half2 unpackUnorm2x16ToHalf(uint x) { return unpackUnorm2x16ToFloat(x); }
half2 unpackSnorm2x16ToHalf(uint x) { return unpackSnorm2x16ToFloat(x); }
uint packUint4x8(uint4 x) { return bit_cast<uint>(uint8_t4(x)); }
uint packInt4x8(int4 x) { return bit_cast<uint>(int8_t4(x)); }
uint packUint4x8Clamp(int4 x) { return packUint4x8(clamp(x, 0, 255)); }
uint packInt4x8Clamp(int4 x) { return packInt4x8(clamp(x, -128, 127)); }
uint4 unpackUint4x8ToUint32(uint x) { return bit_cast<uint8_t4>(x); }
int4 unpackInt4x8ToInt32(uint x) { return bit_cast<int8_t4>(x); }
uint16_t4 unpackUint4x8ToUint16(uint x) { return bit_cast<uint8_t4>(x); }
int16_t4 unpackInt4x8ToInt16(uint x) { return bit_cast<int8_t4>(x); }

// HLSL's names for the same.
typealias uint8_t4_packed = uint;
typealias int8_t4_packed = uint;
uint pack_u8(uint4 x) { return packUint4x8(x); }
uint pack_s8(int4 x) { return packInt4x8(x); }
uint pack_clamp_u8(int4 x) { return packUint4x8Clamp(x); }
uint pack_clamp_s8(int4 x) { return packInt4x8Clamp(x); }
uint4 unpack_u8u32(uint x) { return unpackUint4x8ToUint32(x); }
int4 unpack_s8s32(uint x) { return unpackInt4x8ToInt32(x); }
uint16_t4 unpack_u8u16(uint x) { return unpackUint4x8ToUint16(x); }
int16_t4 unpack_s8s16(uint x) { return unpackInt4x8ToInt16(x); }
