//! Headless Chromium, driven through its debugging pipe.

use serde_json::{Value, json};

use super::{Background, CommandExt, ROOT, Sandbox};

/// Chromium ends each message with a NUL. The two `tr` commands translate to and from lines.
const START_SCRIPT: &str = r"stdbuf -o0 tr '\n' '\0' |
    HOME=$PWD TMPDIR=$PWD chromium --headless --no-sandbox --disable-gpu --disable-crash-reporter \
        --user-data-dir=browser --remote-debugging-pipe 3<&0 4>&1 >&2 |
    stdbuf -o0 tr '\0' '\n'";

pub struct Browser {
    pipe: Background,
    session: Value,
}

impl Browser {
    pub fn open(s: &Sandbox, url: &str) -> Self {
        let mut browser = Self { pipe: s.shell(ROOT, START_SCRIPT).start(), session: json!("") };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        browser.call("Page.enable", json!({}));
        browser.visit(url);
        browser
    }

    /// Skips messages until one is wanted.
    fn next_message(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        std::iter::repeat_with(|| serde_json::from_str(&self.pipe.line()).unwrap())
            .find(is_wanted)
            .unwrap()
    }

    /// Calls a method of the DevTools protocol, and returns its result.
    fn call(&mut self, method: &str, params: Value) -> Value {
        let call = json!({"id": 1, "sessionId": self.session, "method": method, "params": params});
        self.pipe.send(&call.to_string());
        let mut answer = self.next_message(|message| message["id"] == 1);
        assert!(
            answer["error"].is_null() && answer["result"]["exceptionDetails"].is_null(),
            "{answer}"
        );
        answer["result"].take()
    }

    pub fn visit(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
        self.next_message(|message| message["method"] == "Page.loadEventFired");
    }

    /// Runs JavaScript that leads to another page, and waits for that.
    pub fn navigate_by(&mut self, script: &str) {
        let params = json!({"expression": script});
        self.pipe.send(&json!({"id": 2, "sessionId": self.session, "method": "Runtime.evaluate", "params": params}).to_string());
        self.next_message(|message| message["method"] == "Page.loadEventFired");
    }

    /// Gives the page a phone's screen.
    pub fn resize(&mut self, width: u32, height: u32) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": true});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Runs JavaScript in the page, and returns its value.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "awaitPromise": true, "returnByValue": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// Waits until an element that matches `selector` contains `text`.
    pub fn until(&mut self, selector: &str, text: &str) {
        let selector = json!(selector);
        let text = json!(text);
        self.evaluate(&format!(
            "new Promise(done => {{
                const has = element => element.textContent.includes({text});
                const look = () => [...document.querySelectorAll({selector})].some(has) && done();
                new MutationObserver(look).observe(document, {{subtree: true, childList: true, characterData: true, attributes: true}});
                look();
            }})"
        ));
    }

    pub fn close(mut self) {
        self.pipe.send(&json!({"id": 1, "method": "Browser.close"}).to_string());
        self.pipe.finish();
    }
}
