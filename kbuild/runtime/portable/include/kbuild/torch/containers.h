// Array references, optionals and the small containers of `c10`.
#pragma once

#include <kbuild/torch/errors.h>
#include <torch/headeronly/util/HeaderOnlyArrayRef.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace c10 {

using std::make_optional;
using std::nullopt;
using std::nullopt_t;
using std::optional;
using string_view = std::string_view;

template <class T>
class ArrayRef final : public HeaderOnlyArrayRef<T> {
  public:
    using HeaderOnlyArrayRef<T>::HeaderOnlyArrayRef;
    constexpr ArrayRef() = default;
    constexpr ArrayRef(HeaderOnlyArrayRef<T> items) : HeaderOnlyArrayRef<T>(items) {}

    constexpr ArrayRef slice(size_t first, size_t count) const { return HeaderOnlyArrayRef<T>::slice(first, count); }
    constexpr ArrayRef slice(size_t first) const { return HeaderOnlyArrayRef<T>::slice(first); }

    friend bool operator==(ArrayRef left, ArrayRef right) { return left.equals(right); }
    friend bool operator!=(ArrayRef left, ArrayRef right) { return !left.equals(right); }
    // These beat the base class's, to which a vector converts just as well.
    friend bool operator==(ArrayRef left, const std::vector<T>& right) { return left.equals(right); }
    friend bool operator!=(ArrayRef left, const std::vector<T>& right) { return !left.equals(right); }
    friend bool operator==(const std::vector<T>& left, ArrayRef right) { return right.equals(left); }
    friend bool operator!=(const std::vector<T>& left, ArrayRef right) { return !right.equals(left); }
};

template <class T>
std::ostream& operator<<(std::ostream& out, ArrayRef<T> items) {
    out << '[';
    for (size_t i = 0; i < items.size(); i++) out << (i ? ", " : "") << items[i];
    return out << ']';
}

template <class T>
class OptionalArrayRef final : public std::optional<ArrayRef<T>> {
    using Base = std::optional<ArrayRef<T>>;

  public:
    constexpr OptionalArrayRef() = default;
    constexpr OptionalArrayRef(std::nullopt_t) {}
    constexpr OptionalArrayRef(const Base& items) : Base(items) {}
    constexpr OptionalArrayRef(const T& item) : Base(ArrayRef<T>(item)) {}
    constexpr OptionalArrayRef(const std::initializer_list<T>& items) : Base(ArrayRef<T>(items)) {}
    template <class Items,
              class = std::enable_if_t<std::is_class_v<Items> && std::is_convertible_v<Items, ArrayRef<T>>>>
    constexpr OptionalArrayRef(const Items& items) : Base(ArrayRef<T>(items)) {}
};

using IntArrayRef = ArrayRef<int64_t>;
using OptionalIntArrayRef = OptionalArrayRef<int64_t>;

template <class T, unsigned InlineCapacity = 0>
class SmallVector : public std::vector<T> {
  public:
    using std::vector<T>::vector;
    SmallVector() = default;
    explicit SmallVector(ArrayRef<T> items) : std::vector<T>(items.begin(), items.end()) {}

    template <class Iterator>
    void append(Iterator first, Iterator last) {
        this->insert(this->end(), first, last);
    }
};

using DimVector = SmallVector<int64_t, 5>;

// Holds a counted reference to a tensor, which costs so little that borrowing is not worth its own path.
template <class T>
class MaybeOwned {
  public:
    MaybeOwned() = default;
    static MaybeOwned borrowed(const T& value) { return MaybeOwned(value); }
    static MaybeOwned owned(T value) { return MaybeOwned(std::move(value)); }
    const T& operator*() const { return value_; }
    const T* operator->() const { return &value_; }

  private:
    explicit MaybeOwned(T value) : value_(std::move(value)) {}
    T value_;
};

template <class Integers>
int64_t multiply_integers(const Integers& factors) {
    int64_t product = 1;
    for (auto factor : factors) product *= factor;
    return product;
}

int64_t maybe_wrap_dim(int64_t dim, int64_t rank, bool wrap_scalar = true);

}  // namespace c10
