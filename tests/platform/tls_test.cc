#include "platform/tls.h"

#include <sys/socket.h>

#include <array>
#include <catch2/catch.hpp>
#include <random>
#include <string>

namespace hvd {
namespace {

using Role = TlsStream::Role;
using Wait = TlsStream::Wait;

std::array<Fd, 2> SocketPair() {
  std::array<int, 2> fds{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data()) == 0);
  return {Fd(fds[0]), Fd(fds[1])};
}

TlsStream StreamOn(Fd socket, Role role, const std::string& secret = "secret",
                   const std::string& purpose = "tests",
                   int64_t records_per_key = TlsStream::kRecordsPerKey) {
  return TlsStream::Open(std::move(socket), TlsKey::Derive(secret, purpose).value(), role,
                         records_per_key)
      .value();
}

void ShakeHands(TlsStream& client, TlsStream& server) {
  REQUIRE(client.Handshake().value() == Wait::kReadable);
  REQUIRE(server.Handshake().value() == Wait::kReadable);
  REQUIRE(client.Handshake().value() == Wait::kNothing);
  REQUIRE(server.Handshake().value() == Wait::kNothing);
}

// Takes the bytes that wait at the stream's socket, before the stream can.
std::string Intercept(const TlsStream& stream) {
  std::string bytes(1 << 16, '\0');
  const ssize_t count = recv(stream.fd(), bytes.data(), bytes.size(), 0);
  REQUIRE(count > 0);
  return bytes.substr(0, count);
}

TEST_CASE("bytes arrive whole through a full socket and changes of key") {
  auto [one, other] = SocketPair();
  const int64_t records_per_key = GENERATE(int64_t{1}, TlsStream::kRecordsPerKey);
  TlsStream client = StreamOn(std::move(one), Role::kClient, "secret", "tests", records_per_key);
  TlsStream server = StreamOn(std::move(other), Role::kServer, "secret", "tests", records_per_key);
  const bool client_writes = GENERATE(true, false);
  TlsStream& writer = client_writes ? client : server;
  TlsStream& reader = client_writes ? server : client;

  std::mt19937 random(1);
  std::string sent(4 << 20, '\0'), received(sent.size(), '\0');
  for (char& byte : sent) byte = static_cast<char>(random());
  size_t written = 0, read = 0;
  int blocked = 0;
  while (read < sent.size()) {
    const absl::string_view rest = absl::string_view(sent).substr(written);
    const size_t cut = std::min<size_t>(rest.size(), random() % 40'000);
    const std::array<absl::string_view, 3> pieces = {rest.substr(0, cut), "", rest.substr(cut)};
    const TlsStream::Progress progress = writer.Write(pieces).value();
    written += progress.bytes;
    blocked += progress.wait == Wait::kWritable;
    const size_t room = std::min<size_t>(sent.size() - read, 1 + random() % 50'000);
    read += reader.Read({&received[read], room}).value().bytes;
  }
  CHECK(blocked > 0);
  CHECK((received == sent));
  CHECK(reader.Read(received).value().wait == Wait::kReadable);
}

TEST_CASE("an established stream") {
  auto [one, other] = SocketPair();
  TlsStream client = StreamOn(std::move(one), Role::kClient);
  TlsStream server = StreamOn(std::move(other), Role::kServer);
  ShakeHands(client, server);
  const std::string marker = "a marker of the plain text";
  REQUIRE(client.Write(marker).value().bytes == marker.size());
  std::string room(marker.size(), '\0');

  SECTION("hides its bytes") { CHECK(Intercept(server).find("marker") == std::string::npos); }
  SECTION("changes its key when it is due") {
    auto [third, fourth] = SocketPair();
    TlsStream restless = StreamOn(std::move(third), Role::kClient, "secret", "tests", 1);
    TlsStream peer = StreamOn(std::move(fourth), Role::kServer);
    ShakeHands(restless, peer);
    REQUIRE(restless.Write(marker).ok());
    const size_t one_record = Intercept(peer).size();
    REQUIRE(restless.Write(marker).ok());
    CHECK(Intercept(peer).size() > one_record);
  }
  SECTION("says when it has read ahead") {
    CHECK_FALSE(server.has_input());
    CHECK(server.Read({room.data(), 2}).value().bytes == 2);
    CHECK(server.has_input());
    CHECK(server.Read(room).value().bytes == marker.size() - 2);
    CHECK_FALSE(server.has_input());
  }
  SECTION("refuses a changed byte, for good") {
    std::string record = Intercept(server);
    record[10] ^= 1;
    REQUIRE(send(client.fd(), record.data(), record.size(), 0) > 0);
    CHECK(absl::IsUnauthenticated(server.Read(room).status()));
    CHECK(absl::IsUnauthenticated(server.Read(room).status()));
  }
  SECTION("delivers what came before the end, and raises no SIGPIPE") {
    { const TlsStream closed = std::move(client); }
    CHECK(absl::IsUnavailable(server.Write(marker).status()));
    CHECK(server.Read(room).value().bytes == marker.size());
    CHECK(room == marker);
    CHECK(absl::IsUnavailable(server.Read(room).status()));
  }
}

TEST_CASE("both ends learn that their keys differ") {
  auto [one, other] = SocketPair();
  const bool same_secret = GENERATE(true, false);
  TlsStream client = StreamOn(std::move(one), Role::kClient);
  TlsStream server = StreamOn(std::move(other), Role::kServer, same_secret ? "secret" : "another",
                              same_secret ? "another" : "tests");
  REQUIRE(client.Handshake().value() == Wait::kReadable);
  CHECK(absl::IsUnauthenticated(server.Handshake().status()));
  CHECK(absl::IsUnauthenticated(client.Handshake().status()));
}

TEST_CASE("a peer that speaks no TLS is refused") {
  auto [one, other] = SocketPair();
  TlsStream stream = StreamOn(std::move(one), GENERATE(Role::kClient, Role::kServer));
  const std::string plain(80, 'x');
  REQUIRE(send(other.get(), plain.data(), plain.size(), 0) > 0);
  CHECK(absl::IsUnauthenticated(stream.Handshake().status()));
}

TEST_CASE("a client starts with the byte that shows TLS") {
  auto [one, other] = SocketPair();
  TlsStream client = StreamOn(std::move(one), Role::kClient);
  REQUIRE(client.Handshake().ok());
  const auto answer = Intercept(StreamOn(std::move(other), Role::kServer));
  CHECK(answer[0] == kTlsFirstByte);
}

TEST_CASE("an empty secret makes no key") { CHECK_FALSE(TlsKey::Derive("", "tests").ok()); }

}  // namespace
}  // namespace hvd
