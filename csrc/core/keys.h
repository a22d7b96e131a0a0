// The key of a step's random stream, as pyshard/head/keys.py makes it: the 8-byte BLAKE2b digest
// (RFC 7693) of a text that ends with the step's number. A GPU makes it from its own counter, so
// that the host need not know the number, and each replay of a CUDA graph gets a new key.
#pragma once

#include "core/dtype.h"

namespace pyshard {

// The text before the number, such as "('sample', 7, ". With the rest, it fits one block.
struct KeyPrefix {
  static constexpr int kCapacity = 128 - 21;

  char text[kCapacity];
  int length;
};

PYSHARD_INLINE uint64_t rotate_right(uint64_t x, int places) {
  return x >> places | x << (64 - places);
}

// Hashes a message of at most one block. The digest's first byte is the result's highest.
PYSHARD_INLINE uint64_t blake2b_64(const uint64_t (&message)[16], int length) {
  constexpr uint64_t kInitial[8] = {0x6a09e667f3bcc908u, 0xbb67ae8584caa73bu, 0x3c6ef372fe94f82bu,
                                    0xa54ff53a5f1d36f1u, 0x510e527fade682d1u, 0x9b05688c2b3e6c1fu,
                                    0x1f83d9abfb41bd6bu, 0x5be0cd19137e2179u};
  // For each round, the order of the message's words, as hexadecimal digits.
  constexpr uint64_t kOrders[10] = {0x0123456789abcdefu, 0xea489fd61c02b753u, 0xb8c052fdae367194u,
                                    0x7931dcbe265a40f8u, 0x905724afe1bc683du, 0x2c6a0b834d75fe19u,
                                    0xc51fed4a0763928bu, 0xdb7ec13950f4862au, 0x6fe9b308c2d714a5u,
                                    0xa2847615fb9e3cd0u};
  const uint64_t first = kInitial[0] ^ 0x01010008u;  // No key, and a digest of 8 bytes.
  uint64_t v[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) v[i] = kInitial[i % 8];
  v[0] = first;
  v[12] ^= length;
  v[14] = ~v[14];  // It is the last block.

#pragma unroll 1
  for (int round = 0; round < 12; ++round) {
    uint64_t order = kOrders[round % 10];
    // The four columns of the 4 x 4 state, and then its four diagonals.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slant = i / 4;
      uint64_t &a = v[i % 4], &b = v[4 + (i + slant) % 4];
      uint64_t &c = v[8 + (i + 2 * slant) % 4], &d = v[12 + (i + 3 * slant) % 4];
#pragma unroll
      for (int half = 0; half < 2; ++half, order <<= 4) {
        a += b + message[order >> 60];
        d = rotate_right(d ^ a, half ? 16 : 32);
        c += d;
        b = rotate_right(b ^ c, half ? 63 : 24);
      }
    }
  }

  uint64_t digest = first ^ v[0] ^ v[8], reversed = 0;
  for (int i = 0; i < 8; ++i, digest >>= 8) reversed = reversed << 8 | (digest & 0xff);
  return reversed;
}

PYSHARD_INLINE uint64_t stream_key(const KeyPrefix& prefix, uint64_t number) {
  uint64_t message[16] = {};
  int length = 0;
  const auto append = [&](uint64_t byte) {
    message[length / 8] |= byte << (length % 8 * 8);
    ++length;
  };
  for (int i = 0; i < prefix.length; ++i) append(static_cast<uint8_t>(prefix.text[i]));
  uint64_t power = 1;
  while (number / power >= 10) power *= 10;
  for (; power > 0; power /= 10) append('0' + number / power % 10);
  append(')');
  return blake2b_64(message, length);
}

}  // namespace pyshard
