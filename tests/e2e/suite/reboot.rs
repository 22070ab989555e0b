//! The second node loses its power.

use std::time::Duration;

use hostlane_e2e::*;

/// Its pod runs again within `patience`, on the lane and with its policy in force.
pub fn assert_returns(test: &Test, patience: Duration, before_the_cut: impl FnOnce()) {
    let [client, stranger, server] =
        test.pods([pod("client"), pod("stranger"), pod("server").on(1).serving(80)]);
    let known = json!([{"from": [{"podSelector": {"matchLabels": {"pod": "client"}}}]}]);
    test.policy("known", json!({"podSelector": {}, "ingress": known}));
    client.await_path(server.at(80), Path::Lane);

    before_the_cut();
    lab("reboot", &[&nodes()[1].name]).success();
    let server = within(patience, "the server to run again", || {
        let object = api::get(&server.api_path()).unwrap();
        let restarted = object["status"]["containerStatuses"][0]["restartCount"] != 0;
        check(restarted && api::is_ready(&object), &object["status"])
            .map(|()| Pod::await_ready(&test.name, "server"))
    });
    client.await_path(server.at(80), Path::Lane);
    client.assert_transfer(server.at(80), Path::Lane);
    stranger.await_failure(server.at(80), "ETIMEDOUT");
}
