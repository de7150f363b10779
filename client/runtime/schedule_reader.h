#ifndef HVD_CLIENT_RUNTIME_SCHEDULE_READER_H_
#define HVD_CLIENT_RUNTIME_SCHEDULE_READER_H_

#include "client/runtime/completer.h"
#include "client/runtime/farewell.h"
#include "client/runtime/lane_driver.h"
#include "client/runtime/messenger.h"

namespace hvd {

// Reads the agent's records from this rank's schedule ring, and hands each to the part that it
// concerns. Guarded by the turn.
class ScheduleReader {
 public:
  ScheduleReader(const AgentLink& link, Ledger& ledger, DeviceWork& device, Completer& completer,
                 LaneDriver& lanes, Farewell& farewell, Messenger& messenger)
      : link_(link),
        ledger_(ledger),
        device_(device),
        completer_(completer),
        lanes_(lanes),
        farewell_(farewell),
        messenger_(messenger),
        ring_(link.own_block().schedule) {}

  bool has_unread() const { return !ring_.empty(); }
  // After an error the session must end.
  absl::Status Read();

 private:
  absl::Status Apply(AgentRecord& record);
  void RemoveSet(int id);

  const AgentLink& link_;
  Ledger& ledger_;
  DeviceWork& device_;
  Completer& completer_;
  LaneDriver& lanes_;
  Farewell& farewell_;
  Messenger& messenger_;

  ByteRing& ring_;
  FrameQueue frames_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_SCHEDULE_READER_H_
